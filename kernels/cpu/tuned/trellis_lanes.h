// The encoder of math/trellis.h with a token in each lane. It gives the same bits, if multiply-adds are not fused.
#pragma once

#include "kernels/cpu/tuned/shuffle.h"

#define FOR_LANES() LOOP_IN_REGISTERS for (int lane = 0; lane < LANES; lane++)

// Fills `indices` with the levels on the best path after `state`, and gives that path's last state.
static Ints search_lanes(int32_t (*restrict indices)[LANES], float (*x)[LANES], int count, const float *unit,
                         Levels levels, Ints state) {
    Floats costs[4];
    Ints took_high[TRELLIS_BLOCK]; // a bit for each state
    for (int s = 0; s < 4; s++)
        costs[s] = choose(state == s, splat(0), splat(1e30f));
    for (int i = 0; i < count; i++) {
        float errors[4][LANES];
        FOR_LANES() {
            float weight, place = trellis_place(levels, x[i][lane] * unit[lane], &weight);
            int first_near = indices[i][lane] = trellis_first_near(levels, place);
            UNROLLED
            for (int subset = 0; subset < 4; subset++)
                errors[subset][lane] = trellis_error(place, weight, first_near, subset);
        }
        Floats next_costs[4];
        took_high[i] = (Ints){0};
        UNROLLED
        for (int s = 0; s < 4; s++) {
            Floats low = costs[s >> 1] + load(errors[trellis_subset(s)]);
            Floats high = costs[s >> 1 | 2] + load(errors[trellis_subset(s | 4)]);
            next_costs[s] = choose(high < low, high, low);
            took_high[i] |= (high < low) & 1 << s;
        }
        memcpy(costs, next_costs, sizeof costs);
    }
    Ints last = {0};
    for (int s = 1; s < 4; s++) {
        last = (Ints)choose(costs[s] < costs[0], (Floats)(s + (Ints){0}), (Floats)last);
        costs[0] = choose(costs[s] < costs[0], costs[s], costs[0]);
    }
    state = last;
    for (int i = count - 1; i >= 0; i--) {
        Ints branches = state | (took_high[i] >> state & 1) << 2;
        int32_t each[LANES];
        store(each, (Floats)branches);
        FOR_LANES()
            indices[i][lane] = trellis_nearest(indices[i][lane], trellis_subset(each[lane]));
        state = branches >> 1;
    }
    return last;
}

static void flip_signs_in_lanes(float (*x)[LANES], int size, int64_t position) {
    for (int first = 0; first < size; first += 32) {
        uint32_t each[LANES];
        for (int lane = 0; lane < LANES; lane++)
            each[lane] = trellis_signs(position + lane, first);
        Words signs = (Words)load(each);
        for (int i = first; i < MIN(first + 32, size); i++, signs >>= 1)
            store(x[i], (Floats)((Words)load(x[i]) ^ signs << 31));
    }
}

// On LANES vectors, one after another. Gives false, and changes nothing, if any is out of a scale's reach.
static bool trellis_round_trip(float *vectors, int size, Format format, int64_t position) {
    float x[HEAD_SIZE_MAX][LANES], unit[LANES];
    transpose_words(x, LANES, vectors, size, LANES, size);
    flip_signs_in_lanes(x, size, position);
    Floats energy = splat(0), overlap = splat(0);
    for (int i = 0; i < size; i++)
        energy += load(x[i]) * load(x[i]);
    for (int lane = 0; lane < LANES; lane++) {
        if (!trellis_can_scale(energy[lane]))
            return false;
        unit[lane] = sqrtf((float)size / energy[lane]);
    }
    Levels levels = trellis_levels(format.bits);
    Ints state = {0};
    for (int first = 0; first < size; first += TRELLIS_BLOCK) {
        int32_t indices[TRELLIS_BLOCK][LANES];
        int count = MIN(TRELLIS_BLOCK, size - first);
        state = search_lanes(indices, x + first, count, unit, levels, state);
        for (int i = 0; i < count; i++) {
            Floats given = load(x[first + i]);
            FOR_LANES()
                x[first + i][lane] = trellis_level(levels, indices[i][lane]);
            overlap += load(x[first + i]) * given;
        }
    }
    flip_signs_in_lanes(x, size, position);
    transpose_words(vectors, size, x, LANES, size, LANES);
    for (int lane = 0; lane < LANES; lane++)
        group_decode(vectors + lane * size, size, f16_saturating(energy[lane] / overlap[lane]), format, NULL);
    return true;
}
