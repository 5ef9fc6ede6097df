// vLLM's per-token-head types, which hold one f32 scale for a vector.
#pragma once

#include "kernels/math/hadamard.h"
#include "kernels/math/level_codes.h"

#define VLLM_SCALE_MIN 1e-6f

SHARED_INLINE uint32_t vllm_int8_encode(float *x, int size) {
    float scale = at_least(largest_magnitude(x, size) / 127, VLLM_SCALE_MIN), inverse = 1 / scale;
    for (int i = 0; i < size; i++)
        x[i] = round_away(x[i] * inverse);
    return float_to_bits(scale);
}

SHARED_INLINE uint32_t vllm_fp8_encode(float *x, int size) {
    float scale = at_least(largest_magnitude(x, size) / E4M3_MAX, VLLM_SCALE_MIN), inverse = 1 / scale;
    for (int i = 0; i < size; i++)
        x[i] = e4m3_round(x[i] * inverse);
    return float_to_bits(scale);
}

// The signs that vLLM draws from PyTorch's generator with its fixed seed, 64 to a word.
SHARED_INLINE void vllm_flip_signs(float *x, int size, float factor) {
    for (int i = 0; i < size; i++) {
        uint64_t negatives = i < 64    ? 0x7F7FCA4E9A8CA6F2u
                             : i < 128 ? 0x9480ABC759BBC293u
                             : i < 192 ? 0x54503BBEB55B747Eu
                                       : 0x5DFBC5FCDF467B7u;
        x[i] *= negatives >> i % 64 & 1 ? -factor : factor;
    }
}

// Its 4-bit codes come after sign flips and a Hadamard transform that is not normalized, but has this gain.
SHARED_INLINE float vllm_int4_gain(int size) {
    return sqrtf((float)(size & -size));
}

// The zero point takes the scale's last four bits.
SHARED_INLINE uint32_t vllm_int4_encode(float *x, int size) {
    Range range = range_of(x, size, 1);
    float scale = at_least((range.high - range.low) / 15, VLLM_SCALE_MIN), inverse = 1 / scale;
    float zero = clamp(round_away(-range.low / scale), 0, 15);
    for (int i = 0; i < size; i++)
        x[i] = clamp(round_away(x[i] * inverse + zero), 0, 15);
    return (float_to_bits(scale) & ~15u) | (zero > 0 ? (uint32_t)zero : 0);
}

SHARED_INLINE LevelScaling vllm_int4_scaling(uint32_t header) {
    LevelScaling scaling = scaling_by(float_from_bits(header & ~15u));
    scaling.zero = (float)(int32_t)(header & 15);
    return scaling;
}
