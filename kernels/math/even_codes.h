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

// 2^bits even levels from the minimum to the maximum, both held as f16.
SHARED_INLINE void minmax_round_trip(float *x, int count, int stride, int bits) {
    Range range = range_of(x, count, stride);
    float low = f16_round_saturating(range.low), top = (float)((1 << bits) - 1);
    float step = (f16_round_saturating(range.high) - low) / top, divisor = step > 0 ? step : 1;
    for (int i = 0; i < count * stride; i += stride)
        x[i] = clamp(round_to_even((x[i] - low) / divisor), 0, top) * step + low;
}

SHARED_INLINE float lowest_code(int bits) {
    return -(float)(1 << (bits - 1));
}

// Two's-complement codes times a scale of either sign.
SHARED_INLINE void signed_round_trip(float *x, int count, int bits, float scale) {
    float lowest = lowest_code(bits), divisor = scale != 0 ? scale : 1;
    for (int i = 0; i < count; i++)
        x[i] = clamp(round_to_even(x[i] / divisor), lowest, -lowest - 1) * scale;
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
SHARED_INLINE void midpoint_round_trip(float *x, int count, int bits) {
    float half = -lowest_code(bits), largest = largest_magnitude(x, count) + 1e-10f, inverse = 1 / largest;
    float step = f16_round_saturating(largest) / half;
    for (int i = 0; i < count; i++)
        x[i] = (clamp(floorf(x[i] * inverse * half + half), 0, 2 * half - 1) - (half - 0.5f)) * step;
}
