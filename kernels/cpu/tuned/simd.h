// The files of this folder are compiled once for each instruction set, with PATH as its name and LANES floats to a
// vector. They use the compiler's generic vectors; the few intrinsics are here. With EMULATED, a path is compiled
// without its instructions, so that tests can run it on any CPU.
#pragma once

#include <glib.h>

#include "kernels/cpu/cpu.h"

#if LANES > 4 && !defined(EMULATED)
#include <immintrin.h>
#define X86_INTRINSICS
#if LANES == 16
#define X86(name) _mm512_##name
#else
#define X86(name) _mm256_##name
#endif
#endif

#define OF_PATH(name) G_PASTE(name, G_PASTE(_, PATH))
#define INLINE static inline __attribute__((always_inline))

// Loops with fewer values than this stay on one thread.
enum { PARALLEL_VALUES = 16384 };

#define PRAGMA(text) _Pragma(#text)
#define PARALLEL_ROWS(matrix) PRAGMA(omp parallel for if ((matrix).rows * (matrix).cols > PARALLEL_VALUES))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE Floats splat(float x) {
    return x - (Floats){0};
}

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) {
    memcpy(to, &x, sizeof x);
}

// The first `count` values, or a whole vector if there are more; `fill` in the other lanes.
INLINE Floats load_some(const float *from, int64_t count, float fill) {
    if (count >= LANES)
        return load(from);
#if defined(X86_INTRINSICS) && LANES == 16
    return _mm512_mask_loadu_ps(splat(fill), (__mmask16)((1u << count) - 1), from);
#elif defined(X86_INTRINSICS)
    Ints present = (Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count;
    return _mm256_blendv_ps(splat(fill), _mm256_maskload_ps(from, (__m256i)present), (Floats)present);
#else
    Floats x = splat(fill);
    memcpy(&x, from, count * sizeof *from);
    return x;
#endif
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Gives b if either is a NaN.
INLINE Floats maximum(Floats a, Floats b) {
#ifdef X86_INTRINSICS
    return X86(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE bool lanes_any(Ints mask) {
#if defined(X86_INTRINSICS) && LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(X86_INTRINSICS)
    return _mm256_movemask_ps((Floats)mask);
#else
    int32_t any = 0;
    for (int i = 0; i < LANES; i++)
        any |= mask[i];
    return any;
#endif
}

INLINE double lanes_sum(Floats x) {
    typedef float Four __attribute__((vector_size(16)));
    typedef double WideFour __attribute__((vector_size(32)));
    WideFour sums = {0};
    for (int i = 0; i < LANES; i += 4)
        sums += __builtin_convertvector((Four){x[i], x[i + 1], x[i + 2], x[i + 3]}, WideFour);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

static inline double floats_dot(const float *a, const float *b, int64_t count) {
    Floats sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum += load_some(a + i, count - i, 0) * load_some(b + i, count - i, 0);
    return lanes_sum(sum);
}

INLINE float lanes_max(Floats x) {
    float max = x[0];
    for (int i = 1; i < LANES; i++)
        max = x[i] > max ? x[i] : max;
    return max;
}

// 2^x for x up to 127, within 2e-7. It stops falling at 2^-64, far below anything that counts beside 1, so that
// products with it do not become subnormal and slow.
INLINE Floats power_of_two(Floats x) {
    const float round_to_integer = 0x1.8p23f + 127; // with the exponent's bias
    x = maximum(splat(-64), x);
    Floats shifted = x + round_to_integer, f = x - (shifted - round_to_integer);
    Floats p =
        1.0f + f * (0.693146978f + f * (0.24022242f + f * (0.0555073376f + f * (0.00967151798f + f * 0.00132647423f))));
    return p * (Floats)((Words)shifted << 23);
}

INLINE Floats exponential(Floats x) {
    return power_of_two(x * (float)M_LOG2E);
}

static inline void row_to_floats(float *restrict to, const void *restrict from, NumberType type, int64_t count) {
    if (type == TYPE_F32)
        memcpy(to, from, count * sizeof *to);
    else if (type == TYPE_BF16)
        for (int64_t i = 0; i < count; i++)
            to[i] = number_load(from, TYPE_BF16, i);
    else
        for (int64_t i = 0; i < count; i++)
            to[i] = number_load(from, TYPE_F16, i);
}

static inline void row_from_floats(void *restrict to, NumberType type, const float *restrict from, int64_t count) {
#if defined(PAIRS) && defined(X86_INTRINSICS)
    if (type == TYPE_BF16 && count % LANES == 0) {
        for (int64_t i = 0; i < count; i += LANES)
            _mm256_storeu_si256((__m256i *)((uint16_t *)to + i), (__m256i)_mm512_cvtneps_pbh(load(from + i)));
        return;
    }
#endif
    if (type == TYPE_F32)
        memcpy(to, from, count * sizeof *from);
    else if (type == TYPE_BF16)
        for (int64_t i = 0; i < count; i++)
            number_store(to, TYPE_BF16, i, from[i]);
    else
        for (int64_t i = 0; i < count; i++)
            number_store(to, TYPE_F16, i, from[i]);
}

// The values themselves if they are f32, and otherwise `buffer`, filled with them.
static inline const float *row_as_floats(float *buffer, const void *from, NumberType type, int64_t count) {
    if (type == TYPE_F32)
        return from;
    row_to_floats(buffer, from, type, count);
    return buffer;
}

// Rows are worked on in pieces of this many floats, which stay in the first-level cache.
enum { PIECE = 512 };

static inline void row_convert(void *to, NumberType to_type, const void *from, NumberType from_type, int64_t count) {
    if (to_type == from_type)
        memcpy(to, from, count * type_bytes(to_type));
    else if (to_type == TYPE_F32)
        row_to_floats(to, from, from_type, count);
    else
        for (int64_t first = 0; first < count; first += PIECE) {
            float piece[PIECE];
            row_to_floats(piece, (const char *)from + first * type_bytes(from_type), from_type,
                          MIN(PIECE, count - first));
            row_from_floats((char *)to + first * type_bytes(to_type), to_type, piece, MIN(PIECE, count - first));
        }
}
