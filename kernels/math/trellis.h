// The code of the fitted formats: trellis-coded quantization of a roughly normal vector, with one f16 scale.
//
// With b bits a value there are 2^(b+1) levels, and level j belongs to subset j mod 4. One bit of each code is a
// branch; it and the two branches before it select the subset, and the other b - 1 bits select a level of that subset.
// So any value can be read from three neighbouring codes, while the encoder searches all paths (Viterbi). Branches
// before the vector's start count as 0.
//
// Signs are flipped first, by a pattern that follows from the position. Repeated tokens have nearly the same vectors,
// and would otherwise have the same errors, which attention adds up rather than averages.
#pragma once

#include "base/random.h"
#include "kernels/math/numbers.h"

// In units of the vector's root mean square, level j is gain u / sqrt(1 - bend u^2), with u = (j + 1/2) / 2^b - 1.
typedef struct {
    float gain, bend, half_count;
} Levels;

// Fitted to the least error on normal vectors of 64 values.
SHARED_INLINE Levels trellis_levels(int bits) {
    Levels levels = {1.62f, bits == 1 ? 0 : 0.94f - 0.75f / (float)bits, (float)(1 << bits)};
    return levels;
}

SHARED_INLINE float trellis_level(Levels levels, int index) {
    float u = ((float)index + 0.5f) / levels.half_count - 1;
    return levels.gain * u / sqrtf(1 - levels.bend * u * u);
}

// Where a value falls among the levels' indices, and a number proportional to the square of their spacing there.
SHARED_INLINE float trellis_place(Levels levels, float value, float *weight) {
    float stretch = levels.gain * levels.gain + levels.bend * value * value;
    *weight = stretch * stretch * stretch;
    return (value / sqrtf(stretch) + 1) * levels.half_count - 0.5f;
}

// The first of the four levels around a place; they hold the nearest level of each subset.
SHARED_INLINE int trellis_first_near(Levels levels, float place) {
    return (int)clamp(place - 1, 0, 2 * levels.half_count - 4);
}

SHARED_INLINE uint32_t trellis_index(Levels levels, float level) {
    float weight;
    return (uint32_t)round_to_even(trellis_place(levels, level, &weight));
}

SHARED_INLINE int trellis_nearest(int first_near, int subset) {
    return first_near + ((subset - first_near) & 3);
}

// Of the nearest level of a subset.
SHARED_INLINE float trellis_error(float place, float weight, int first_near, int subset) {
    float distance = place - (float)trellis_nearest(first_near, subset);
    return weight * distance * distance;
}

// `branches` has the newest in bit 0.
SHARED_INLINE int trellis_subset(uint32_t branches) {
    return (int)(((branches ^ branches >> 2) & 1) << 1 | (branches >> 1 & 1));
}

enum { TRELLIS_BLOCK = 64 };

// The best branches for up to a block of values, the last in bit 0, after the two in `state`.
SHARED_INLINE uint64_t trellis_search(const float *x, int count, float unit, Levels levels, int state) {
    float costs[4], errors[4], next_costs[4];
    uint64_t paths[4], next_paths[4];
    for (int s = 0; s < 4; s++) {
        costs[s] = s == state ? 0 : 1e30f;
        paths[s] = 0;
    }
    for (int i = 0; i < count; i++) {
        float weight, place = trellis_place(levels, x[i] * unit, &weight);
        int first_near = trellis_first_near(levels, place);
        for (int subset = 0; subset < 4; subset++)
            errors[subset] = trellis_error(place, weight, first_near, subset);
        for (int s = 0; s < 4; s++) {
            float low = costs[s >> 1] + errors[trellis_subset(s)];
            float high = costs[s >> 1 | 2] + errors[trellis_subset(s | 4)];
            uint64_t take_high = -(uint64_t)(high < low); // a mask: a branch here would be mispredicted half the time
            next_costs[s] = high < low ? high : low;
            next_paths[s] = ((paths[s >> 1 | 2] & take_high) | (paths[s >> 1] & ~take_high)) << 1 | (s & 1);
        }
        for (int s = 0; s < 4; s++) {
            costs[s] = next_costs[s];
            paths[s] = next_paths[s];
        }
    }
    for (int s = 1; s < 4; s++)
        if (costs[s] < costs[0]) {
            costs[0] = costs[s];
            paths[0] = paths[s];
        }
    return paths[0];
}

// A bit for each of 32 values from `first` on, a multiple of 32.
SHARED_INLINE uint32_t trellis_signs(int64_t position, int first) {
    return (uint32_t)random_key((uint64_t)position, first);
}

// Its own inverse.
SHARED_INLINE void trellis_flip_signs(float *x, int size, int64_t position) {
    for (int first = 0; first < size; first += 32) {
        uint32_t signs = trellis_signs(position, first);
        for (int i = 0; i < 32 && first + i < size; i++)
            x[first + i] = float_from_bits(float_to_bits(x[first + i]) ^ signs >> i << 31);
    }
}

// Whether a vector with this sum of squares is in an f16 scale's reach.
SHARED_INLINE bool trellis_can_scale(float energy) {
    return energy > 1e-30f && energy < 1e30f;
}

// The scale makes the error orthogonal to the vector, so that attention scores are not shrunk on average.
SHARED_INLINE uint32_t trellis_encode(float *x, int size, int bits) {
    float energy = 0, overlap = 0;
    for (int i = 0; i < size; i++)
        energy += x[i] * x[i];
    if (!trellis_can_scale(energy)) { // a NaN stays
        for (int i = 0; i < size; i++)
            x[i] *= 0;
        return 0;
    }
    Levels levels = trellis_levels(bits);
    float unit = sqrtf((float)size / energy), weight;
    uint64_t branches = 0;
    for (int first = 0; first < size; first += TRELLIS_BLOCK) {
        int count = size - first < TRELLIS_BLOCK ? size - first : TRELLIS_BLOCK;
        uint64_t path = trellis_search(x + first, count, unit, levels, (int)(branches & 3));
        for (int i = 0; i < count; i++) {
            branches = branches << 1 | (path >> (count - 1 - i) & 1);
            int first_near = trellis_first_near(levels, trellis_place(levels, x[first + i] * unit, &weight));
            float level = trellis_level(levels, trellis_nearest(first_near, trellis_subset((uint32_t)branches)));
            overlap += level * x[first + i];
            x[first + i] = level;
        }
    }
    return f16_saturating(energy / overlap);
}
