// ggml's Q4_K, Q5_K and Q6_K: 256 values in groups, whose scales are themselves small integers times an f16.
#pragma once

#include "kernels/math/numbers.h"

enum { SUPER_BLOCK = 256 };

// With all that it calls from its file, also for CPUs with wider vectors. Both versions give the same bits.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default"), flatten))
#else
#define ALSO_FOR_AVX2
#endif

// `bits` is 4, 5 or 6.
void super_block_encode(uint8_t *bytes, const float x[SUPER_BLOCK], int bits);
void super_block_decode(float x[SUPER_BLOCK], const uint8_t *bytes, int bits);

// At any address.
static inline void half_store(uint8_t *bytes, float x) {
    uint16_t code = f16_from_float(x);
    memcpy(bytes, &code, sizeof code);
}

static inline float half_load(const uint8_t *bytes) {
    return number_load(bytes, TYPE_F16, 0);
}
