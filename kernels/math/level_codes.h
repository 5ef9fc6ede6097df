// Codes with a fixed set of uneven levels: small floats, and the Lloyd-Max levels of a normal distribution.
#pragma once

#include "kernels/math/even_codes.h"

#define E4M3_MAX 448.0f

// Of rising levels; halfway goes up. The loop is unrolled, so that constant levels need no memory.
SHARED_INLINE float nearest_level(float x, const float *levels, int count) {
    float nearest = levels[0];
    LOOP_UNROLLED
    for (int i = 1; i < count; i++)
        nearest = x - levels[i - 1] < levels[i] - x ? nearest : levels[i];
    return nearest;
}

// To nearest even, saturating. Adding a number whose last digit is worth one step does the rounding.
SHARED_INLINE float small_float_round(float x, int mantissa_bits, float smallest_normal, float largest) {
    float magnitude = clamp(fabsf(x), 0, largest), power = float_from_bits(float_to_bits(magnitude) & 0x7F800000);
    float shift = (power > smallest_normal ? power : smallest_normal) * (float)(1 << (23 - mantissa_bits));
    return copysignf((magnitude + shift) - shift, x);
}

SHARED_INLINE float e4m3_round(float x) {
    return small_float_round(x, 3, 0x1p-6f, E4M3_MAX);
}

SHARED_INLINE float e5m2_round(float x) {
    return small_float_round(x, 2, 0x1p-14f, 57344);
}

SHARED_INLINE void e4m3_round_trip(float *x, int count, float scale) {
    for (int i = 0; i < count; i++)
        x[i] = e4m3_round(x[i] / scale) * scale;
}

// E2M1 with halves rounded away from zero, times the least power of two that keeps the group in range.
SHARED_INLINE void mxfp4_round_trip(float *x, int count) {
    const float levels[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    float least = clamp(largest_magnitude(x, count) / 6, 1e-10f, 0x1p125f);
    float scale = isnan(least) ? least : float_from_bits((float_to_bits(least) + 0x7FFFFF) & 0x7F800000);
    for (int i = 0; i < count; i++)
        x[i] = copysignf(nearest_level(fabsf(x[i] / scale), levels, 8), x[i]) * scale;
}

// The direction in 3 or 4 bits a value, read back at the vector's f16 length. The levels are where vLLM's solver stops.
SHARED_INLINE void lloyd_round_trip(float *x, int count, int bits) {
    const float narrow[] = {0.244984f, 0.755646f, 1.34318f, 2.15035f};
    const float wide[] = {0.128428f, 0.388138f, 0.65688f, 0.942448f, 1.256258f, 1.617882f, 2.068447f, 2.730922f};
    float length = length_of(x, count), unit = sqrtf((float)count) / (length + 1e-8f);
    for (int i = 0; i < count; i++) {
        float magnitude = fabsf(x[i]) * unit;
        float level = bits == 3 ? nearest_level(magnitude, narrow, 4) : nearest_level(magnitude, wide, 8);
        x[i] = x[i] < 0 ? -level : level;
    }
    float scale = f16_round_saturating(length) / length_of(x, count);
    for (int i = 0; i < count; i++)
        x[i] *= scale;
}
