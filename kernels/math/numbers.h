// The 16-bit number types, rounded to nearest even. No branches, so that loops over them vectorize.
#pragma once

#include <math.h>
#include <string.h>
#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "base/matrix.h"

#define F16_MAX 65504.0f

// Before a short loop of fixed length. The arrays of a LOOP_IN_REGISTERS are a GPU thread's registers or a CPU's
// vectors; GCC would unroll it first, and then fail to vectorize it.
#ifdef __CUDA_ARCH__
#define LOOP_UNROLLED _Pragma("unroll")
#define LOOP_IN_REGISTERS _Pragma("unroll")
#elif defined(__CUDACC__)
#define LOOP_UNROLLED
#define LOOP_IN_REGISTERS
#else
#define LOOP_UNROLLED _Pragma("GCC unroll 16")
#define LOOP_IN_REGISTERS _Pragma("GCC unroll 1")
#endif

SHARED_INLINE uint32_t float_to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SHARED_INLINE float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

SHARED_INLINE float bf16_to_float(uint16_t code) {
    return float_from_bits((uint32_t)code << 16);
}

SHARED_INLINE uint16_t bf16_from_float(float x) {
    uint32_t bits = float_to_bits(x);
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (uint16_t)((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded);
}

SHARED_INLINE float f16_to_float(uint16_t code) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(code));
#else
    uint32_t magnitude = code & 0x7FFFu;
    uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
    uint32_t subnormal = float_to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return float_from_bits((magnitude < 0x400 ? subnormal : normal) | (uint32_t)(code & 0x8000u) << 16);
#endif
}

SHARED_INLINE uint16_t f16_from_float(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    uint32_t bits = float_to_bits(x), magnitude = bits & 0x7FFFFFFF;
    uint32_t normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats near one half are 2^-24 apart, as f16's subnormals are, so the addition does the rounding.
    uint32_t subnormal = float_to_bits(float_from_bits(magnitude) + 0.5f) - float_to_bits(0.5f);
    uint32_t code = magnitude < (113u << 23) ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
    return (uint16_t)((magnitude > 0x7F800000 ? 0x7E00 : code) | ((bits >> 16) & 0x8000));
#endif
}

// Both keep a NaN.
SHARED_INLINE float at_least(float x, float low) {
    return x < low ? low : x;
}

SHARED_INLINE float clamp(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}

// For codes: from 2^22 on, the result is only near x. Unlike rintf, it vectorizes on every CPU, and is fast on a GPU.
SHARED_INLINE float round_to_even(float x) {
    return (x + 0x1.8p23f) - 0x1.8p23f;
}

// As roundf, but it vectorizes.
SHARED_INLINE float round_away(float x) {
    return copysignf(floorf(fabsf(x) + 0x1.fffffep-2f), x);
}

SHARED_INLINE uint16_t f16_saturating(float x) {
    return f16_from_float(clamp(x, -F16_MAX, F16_MAX));
}

SHARED_INLINE float f16_round_saturating(float x) {
    return f16_to_float(f16_saturating(x));
}

// A checkpoint's tensors may lie at any address, hence the copies.
SHARED_INLINE float number_load(const void *data, NumberType type, int64_t index) {
    const char *from = (const char *)data + index * (int64_t)type_bytes(type);
    float wide;
    uint16_t narrow;
    if (type == TYPE_F32) {
        memcpy(&wide, from, sizeof wide);
        return wide;
    }
    memcpy(&narrow, from, sizeof narrow);
    return type == TYPE_BF16 ? bf16_to_float(narrow) : f16_to_float(narrow);
}

SHARED_INLINE void number_store(void *data, NumberType type, int64_t index, float x) {
    if (type == TYPE_F32)
        ((float *)data)[index] = x;
    else
        ((uint16_t *)data)[index] = type == TYPE_BF16 ? bf16_from_float(x) : f16_from_float(x);
}

SHARED_INLINE float matrix_get(Matrix matrix, int64_t row, int64_t col) {
    return number_load(matrix.data, matrix.type, row * matrix.stride + col);
}

SHARED_INLINE void matrix_set(Matrix matrix, int64_t row, int64_t col, float x) {
    number_store(matrix.data, matrix.type, row * matrix.stride + col, x);
}
