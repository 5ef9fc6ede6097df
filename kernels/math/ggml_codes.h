// ggml's block types. Codes come from the f32 scale, which is then stored as f16. Every step keeps the order of ggml's
// reference code, so that the values are the same to the bit.
#pragma once

#include <stdbool.h>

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
SHARED_INLINE void ggml_signed_round_trip(float *x, int count, int bits) {
    float scale = signed_extreme(x, count) / lowest_code(bits), inverse = inverse_or_zero(scale);
    scale = f16_round_saturating(scale);
    for (int i = 0; i < count; i++)
        x[i] = ggml_signed_code(x[i] * inverse, bits) * scale;
}

// q4_1 and q5_1.
SHARED_INLINE void ggml_offset_round_trip(float *x, int count, int bits) {
    Range range = range_of(x, count, 1);
    float top = (float)((1 << bits) - 1), step = (range.high - range.low) / top, inverse = inverse_or_zero(step);
    float low = f16_round_saturating(range.low);
    step = f16_round_saturating(step);
    for (int i = 0; i < count; i++)
        x[i] = clamp(floorf((x[i] - range.low) * inverse + 0.5f), 0, top) * step + low;
}

SHARED_INLINE void ggml_q8_round_trip(float *x, int count) {
    float scale = largest_magnitude(x, count) / 127, inverse = inverse_or_zero(scale);
    scale = f16_round_saturating(scale);
    for (int i = 0; i < count; i++)
        x[i] = round_away(x[i] * inverse) * scale;
}

// iq4_nl, or with even levels ik_llama.cpp's q4_0. The scale is fitted to the codes, each weighted by its value
// squared.
SHARED_INLINE void ggml_refitted_round_trip(float *x, int count, bool even) {
    const float levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    float scale = signed_extreme(x, count) / (even ? lowest_code(4) : levels[0]), inverse = inverse_or_zero(scale);
    float overlap = 0, energy = 0;
    for (int i = 0; i < count; i++) {
        float level = even ? ggml_signed_code(x[i] * inverse, 4) : nearest_level(x[i] * inverse, levels, 16);
        float weighted = x[i] * x[i] * level;
        overlap += weighted * x[i];
        energy += weighted * level;
        x[i] = level;
    }
    scale = f16_round_saturating(energy > 0 && energy <= FLT_MAX ? overlap / energy : scale);
    for (int i = 0; i < count; i++)
        x[i] *= scale;
}
