// Codes with evenly spaced levels, whose scale follows from a group's extremes.
#pragma once

#include <float.h>

#include "kernels/math/numbers.h"

// The first value of largest magnitude. Searches of integers vectorize, and those of floats do not.
SHARED_INLINE float signed_extreme(const float *x, int count) {
    int32_t positive = -1, negative = -1;
    for (int i = 0; i < count; i++) {
        int32_t bits = (int32_t)float_to_bits(x[i]), flipped = bits ^ INT32_MIN;
        positive = bits > positive ? bits : positive;
        negative = flipped > negative ? flipped : negative;
    }
    if (positive != negative)
        return positive > negative ? float_from_bits(positive) : -float_from_bits(negative);
    while ((int32_t)(float_to_bits(*x) & INT32_MAX) != positive)
        x++;
    return *x;
}

SHARED_INLINE float largest_magnitude(const float *x, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits = (int32_t)(float_to_bits(x[i]) & INT32_MAX);
        largest = bits > largest ? bits : largest;
    }
    return float_from_bits(largest);
}

SHARED_INLINE float length_of(const float *x, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sqrtf(sum);
}

typedef struct {
    float low, high;
} Range;

SHARED_INLINE Range range_of(const float *x, int count, int stride) {
    Range range = {x[0], x[0]};
    for (int i = stride; i < count * stride; i += stride) {
        range.low = x[i] < range.low ? x[i] : range.low;
        range.high = x[i] > range.high ? x[i] : range.high;
    }
    return range;
}

// A level is read as (level - zero) * scale + offset.
typedef struct {
    float scale, zero, offset;
} LevelScaling;

// Adding minus zero changes nothing, not even the sign of a zero.
SHARED_INLINE LevelScaling scaling_by(float scale) {
    LevelScaling scaling = {scale, 0, -0.0f};
    return scaling;
}

SHARED_INLINE float scaling_apply(LevelScaling scaling, float level) {
    return (level - scaling.zero) * scaling.scale + scaling.offset;
}

SHARED_INLINE uint32_t f16_pair(float first, float second) {
    return f16_saturating(first) | (uint32_t)f16_saturating(second) << 16;
}

// 2^bits even levels from the minimum to the maximum, which the header holds as an f16_pair.
SHARED_INLINE LevelScaling minmax_scaling(uint32_t header, int bits) {
    float low = f16_to_float((uint16_t)header);
    LevelScaling scaling = {(f16_to_float((uint16_t)(header >> 16)) - low) / (float)((1 << bits) - 1), 0, low};
    return scaling;
}

SHARED_INLINE float minmax_level(float x, LevelScaling scaling, int bits) {
    float divisor = scaling.scale > 0 ? scaling.scale : 1;
    return clamp(round_to_even((x - scaling.offset) / divisor), 0, (float)((1 << bits) - 1));
}

SHARED_INLINE uint32_t minmax_encode(float *x, int count, int stride, int bits) {
    Range range = range_of(x, count, stride);
    uint32_t header = f16_pair(range.low, range.high);
    LevelScaling scaling = minmax_scaling(header, bits);
    for (int i = 0; i < count * stride; i += stride)
        x[i] = minmax_level(x[i], scaling, bits);
    return header;
}

SHARED_INLINE float lowest_code(int bits) {
    return -(float)(1 << (bits - 1));
}

// Signed whole levels, for a scale of either sign. Gives that back.
SHARED_INLINE float signed_encode(float *x, int count, int bits, float scale) {
    float lowest = lowest_code(bits), divisor = scale != 0 ? scale : 1;
    for (int i = 0; i < count; i++)
        x[i] = clamp(round_to_even(x[i] / divisor), lowest, -lowest - 1);
    return scale;
}

// The f16 scale that takes the first value of largest magnitude to the lowest code.
SHARED_INLINE float absmax_scale(const float *x, int count, int bits) {
    return f16_round_saturating(signed_extreme(x, count) / lowest_code(bits));
}

// The f32 scale that takes the largest magnitude to the highest code, which leaves the lowest unused.
SHARED_INLINE float symmetric_scale(const float *x, int count, int bits) {
    return at_least(largest_magnitude(x, count) / (-lowest_code(bits) - 1), FLT_MIN);
}

// 2^bits equal cells up to the largest magnitude, held as f16. Each is read at its middle, so no level is zero.
SHARED_INLINE uint32_t midpoint_encode(float *x, int count, int bits) {
    float half = -lowest_code(bits), largest = largest_magnitude(x, count) + 1e-10f, inverse = 1 / largest;
    for (int i = 0; i < count; i++)
        x[i] = clamp(floorf(x[i] * inverse * half + half), 0, 2 * half - 1) - (half - 0.5f);
    return f16_saturating(largest);
}
