// vLLM's per-token-head types, which hold one f32 scale for a vector.
#pragma once

#include "kernels/math/hadamard.h"
#include "kernels/math/level_codes.h"

#define VLLM_SCALE_MIN 1e-6f

SHARED_INLINE void vllm_int8_round_trip(float *x, int size) {
    float scale = at_least(largest_magnitude(x, size) / 127, VLLM_SCALE_MIN), inverse = 1 / scale;
    for (int i = 0; i < size; i++)
        x[i] = round_away(x[i] * inverse) * scale;
}

SHARED_INLINE void vllm_fp8_round_trip(float *x, int size) {
    float scale = at_least(largest_magnitude(x, size) / E4M3_MAX, VLLM_SCALE_MIN), inverse = 1 / scale;
    for (int i = 0; i < size; i++)
        x[i] = e4m3_round(x[i] * inverse) * scale;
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

// After sign flips and a Hadamard transform that is not normalized. The zero point takes the scale's last four bits.
SHARED_INLINE void vllm_int4_round_trip(float *x, int size) {
    float gain = sqrtf((float)(size & -size));
    vllm_flip_signs(x, size, gain);
    hadamard_rotate(x, size);
    Range range = range_of(x, size, 1);
    float scale = at_least((range.high - range.low) / 15, VLLM_SCALE_MIN), inverse = 1 / scale;
    float zero = clamp(round_away(-range.low / scale), 0, 15);
    scale = float_from_bits(float_to_bits(scale) & ~15u);
    for (int i = 0; i < size; i++)
        x[i] = (clamp(round_away(x[i] * inverse + zero), 0, 15) - zero) * scale;
    hadamard_rotate(x, size);
    vllm_flip_signs(x, size, 1 / gain);
}
