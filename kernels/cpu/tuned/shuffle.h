// What moves values between a vector's lanes.
#pragma once

#include "kernels/cpu/tuned/tile.h"

typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));

INLINE Words lane_numbers(void) {
    Words numbers;
    for (int i = 0; i < LANES; i++)
        numbers[i] = i;
    return numbers;
}

// From a table of two vectors. Higher bits of an index are ignored.
INLINE Floats pick(Floats low, Floats high, Words index) {
#if defined(X86_INTRINSICS) && LANES == 16
    return _mm512_permutex2var_ps(low, (__m512i)index, high);
#elif defined(X86_INTRINSICS)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, (__m256i)index),
                            _mm256_permutevar8x32_ps(high, (__m256i)index), (Floats)(index << 28));
#else
    const Floats table[] = {low, high};
    float picked[LANES];
    for (int i = 0; i < LANES; i++)
        picked[i] = table[index[i] / LANES % 2][index[i] % LANES];
    return load(picked);
#endif
}

// The same in 16 bits.
INLINE Halves pick_halves(Halves low, Halves high, Halves index) {
#if defined(X86_INTRINSICS) && LANES == 16
    return (Halves)_mm512_permutex2var_epi16((__m512i)low, (__m512i)index, (__m512i)high);
#else
    const Halves table[] = {low, high};
    Halves picked;
    for (int i = 0; i < 2 * LANES; i++)
        picked[i] = table[index[i] / (2 * LANES) % 2][index[i] % (2 * LANES)];
    return picked;
#endif
}

// The bits of `mask` from the first, and the others from the second.
INLINE Halves blend_bits(Halves masked, Halves other, uint16_t mask) {
#if defined(X86_INTRINSICS) && LANES == 16
    return (Halves)_mm512_ternarylogic_epi32((__m512i)masked, (__m512i)other, _mm512_set1_epi16((short)mask), 0xE4);
#else
    return other ^ ((other ^ masked) & mask);
#endif
}

// Of LANES vectors, in place.
INLINE void transpose_square(Floats *rows) {
    Words zip = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    UNROLLED
    for (int step = 1; step < LANES; step *= 2) {
        Floats zipped[LANES];
        UNROLLED
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = pick(rows[i], rows[i + LANES / 2], zip);
            zipped[2 * i + 1] = pick(rows[i], rows[i + LANES / 2], zip + LANES / 2);
        }
        UNROLLED_BY(16)
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

// to[col * to_step + row] = from[row * from_step + col], in words.
static inline void transpose_words(void *to, int64_t to_step, const void *from, int64_t from_step, int64_t rows,
                                   int64_t cols) {
    int64_t square_rows = 0, square_cols = 0;
#ifdef X86_INTRINSICS
    square_rows = rows - rows % LANES;
    square_cols = cols - cols % LANES;
    for (int64_t col = 0; col < square_cols; col += LANES)
        for (int64_t row = 0; row < square_rows; row += LANES) {
            Floats square[LANES];
            UNROLLED_BY(16)
            for (int i = 0; i < LANES; i++)
                square[i] = load((const char *)from + 4 * ((row + i) * from_step + col));
            transpose_square(square);
            UNROLLED_BY(16)
            for (int i = 0; i < LANES; i++)
                store((char *)to + 4 * ((col + i) * to_step + row), square[i]);
        }
#endif
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = row < square_rows ? square_cols : 0; col < cols; col++)
            memcpy((char *)to + 4 * (col * to_step + row), (const char *)from + 4 * (row * from_step + col), 4);
}

// The sum of each vector's lanes. Both arrays are padded to a multiple of LANES, and the vectors are spoilt.
static inline void sum_each(float *sums, Floats *vectors, int count) {
    for (int first = 0; first < count; first += LANES) {
        transpose_square(vectors + first);
        Floats sum = vectors[first];
        for (int i = 1; i < LANES; i++)
            sum += vectors[first + i];
        store(sums + first, sum);
    }
}

// Within 3e-7.
INLINE Floats inverse_root(Floats x) {
#ifdef X86_INTRINSICS
#if LANES == 16
    Floats guess = _mm512_rsqrt14_ps(x);
#else
    Floats guess = _mm256_rsqrt_ps(x);
#endif
    return guess * (1.5f - 0.5f * x * guess * guess);
#else
    for (int i = 0; i < LANES; i++)
        x[i] = 1 / sqrtf(x[i]);
    return x;
#endif
}
