// ggml's block types. Codes come from the f32 scale, which is then stored as f16. Every step keeps the order of ggml's
// reference code, so that the values are the same to the bit.
#pragma once

#include "kernels/math/level_codes.h"

// A scale too small for that is 0 in f16 anyway.
SHARED_INLINE float inverse_or_zero(float scale) {
    return fabsf(scale) >= FLT_MIN ? 1 / scale : 0;
}

SHARED_INLINE float ggml_signed_code(float scaled, int bits) {
    float lowest = lowest_code(bits);
    return clamp(floorf(scaled + (0.5f - lowest)) + lowest, lowest, -lowest - 1);
}

// q4_0, q5_0 and q6_0.
SHARED_INLINE uint32_t ggml_signed_encode(float *x, int count, int bits) {
    float scale = signed_extreme(x, count) / lowest_code(bits), inverse = inverse_or_zero(scale);
    for (int i = 0; i < count; i++)
        x[i] = ggml_signed_code(x[i] * inverse, bits);
    return f16_saturating(scale);
}

// q4_1 and q5_1.
SHARED_INLINE uint32_t ggml_offset_encode(float *x, int count, int bits) {
    Range range = range_of(x, count, 1);
    float top = (float)((1 << bits) - 1), step = (range.high - range.low) / top, inverse = inverse_or_zero(step);
    for (int i = 0; i < count; i++)
        x[i] = clamp(floorf((x[i] - range.low) * inverse + 0.5f), 0, top);
    return f16_pair(step, range.low);
}

SHARED_INLINE LevelScaling ggml_offset_scaling(uint32_t header) {
    LevelScaling scaling = {f16_to_float((uint16_t)header), 0, f16_to_float((uint16_t)(header >> 16))};
    return scaling;
}

SHARED_INLINE uint32_t ggml_q8_encode(float *x, int count) {
    float scale = largest_magnitude(x, count) / 127, inverse = inverse_or_zero(scale);
    for (int i = 0; i < count; i++)
        x[i] = round_away(x[i] * inverse);
    return f16_saturating(scale);
}

#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

SHARED_INLINE float iq4_level(uint32_t code) {
    const float levels[] = {IQ4_LEVELS};
    return level_at(code, levels, 16);
}

// iq4_nl, or with even levels ik_llama.cpp's q4_0. The scale is fitted to the codes, each weighted by its value
// squared.
SHARED_INLINE uint32_t ggml_refitted_encode(float *x, int count, bool even) {
    const float levels[] = {IQ4_LEVELS};
    float scale = signed_extreme(x, count) / (even ? lowest_code(4) : levels[0]), inverse = inverse_or_zero(scale);
    float overlap = 0, energy = 0;
    for (int i = 0; i < count; i++) {
        float level = even ? ggml_signed_code(x[i] * inverse, 4) : nearest_level(x[i] * inverse, levels, 16);
        float weighted = x[i] * x[i] * level;
        overlap += weighted * x[i];
        energy += weighted * level;
        x[i] = level;
    }
    return f16_saturating(energy > 0 && energy <= FLT_MAX && fabsf(overlap) <= FLT_MAX ? overlap / energy : scale);
}
