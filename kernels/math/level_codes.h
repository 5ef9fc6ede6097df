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

SHARED_INLINE float level_at(uint32_t index, const float *levels, uint32_t count) {
    float level = levels[0];
    LOOP_UNROLLED
    for (uint32_t i = 1; i < count; i++)
        level = index == i ? levels[i] : level;
    return level;
}

// A code of a sign, then an index among `count` magnitudes.
SHARED_INLINE float signed_level_at(uint32_t code, const float *magnitudes, uint32_t count) {
    float magnitude = level_at(code % count, magnitudes, count);
    return code < count ? magnitude : -magnitude;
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

SHARED_INLINE void e4m3_encode(float *x, int count, float scale) {
    for (int i = 0; i < count; i++)
        x[i] = e4m3_round(x[i] / scale);
}

// Its bits are those of an f16 that is 256 times smaller, but for the NaN.
SHARED_INLINE uint32_t e4m3_code(float level) {
    uint32_t half = f16_from_float(level / 256);
    return isnan(level) ? 0x7F : (half >> 8 & 0x80) | (half >> 7 & 0x7F);
}

SHARED_INLINE float e4m3_level(uint32_t code) {
    return (code & 0x7F) == 0x7F ? NAN : f16_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7)) * 256;
}

#define E2M1_LEVELS 0, 0.5f, 1, 1.5f, 2, 3, 4, 6

SHARED_INLINE float mxfp4_level(uint32_t code) {
    const float levels[] = {E2M1_LEVELS};
    return signed_level_at(code, levels, 8);
}

SHARED_INLINE float mxfp4_scale(uint32_t exponent) {
    return exponent == 0xFF ? NAN : float_from_bits(exponent << 23);
}

// E2M1 with halves rounded away from zero, times the least power of two that keeps the group in range.
SHARED_INLINE uint32_t mxfp4_encode(float *x, int count) {
    const float levels[] = {E2M1_LEVELS};
    float least = clamp(largest_magnitude(x, count) / 6, 1e-10f, 0x1p125f);
    uint32_t exponent = isnan(least) ? 0xFF : (float_to_bits(least) + 0x7FFFFF) >> 23;
    float scale = mxfp4_scale(exponent);
    for (int i = 0; i < count; i++)
        x[i] = copysignf(nearest_level(fabsf(x[i] / scale), levels, 8), x[i]);
    return exponent;
}

// Where vLLM's solver stops.
#define LLOYD3_LEVELS 0.244984f, 0.755646f, 1.34318f, 2.15035f
#define LLOYD4_LEVELS 0.128428f, 0.388138f, 0.65688f, 0.942448f, 1.256258f, 1.617882f, 2.068447f, 2.730922f

SHARED_INLINE float lloyd_level(uint32_t code, int bits) {
    const float narrow[] = {LLOYD3_LEVELS}, wide[] = {LLOYD4_LEVELS};
    return bits == 3 ? signed_level_at(code, narrow, 4) : signed_level_at(code, wide, 8);
}

// The direction in 3 or 4 bits a value. It is read back at the vector's f16 length, which is the header.
SHARED_INLINE uint32_t lloyd_encode(float *x, int count, int bits) {
    const float narrow[] = {LLOYD3_LEVELS}, wide[] = {LLOYD4_LEVELS};
    float length = length_of(x, count), unit = sqrtf((float)count) / (length + 1e-8f);
    for (int i = 0; i < count; i++) {
        float magnitude = fabsf(x[i]) * unit;
        float level = bits == 3 ? nearest_level(magnitude, narrow, 4) : nearest_level(magnitude, wide, 8);
        x[i] = x[i] < 0 ? -level : level;
    }
    return f16_saturating(length);
}
