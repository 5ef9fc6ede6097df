// The register tile that matrix products, attention and the delta rule share. Operands are 32-bit words: one float
// each, or with PAIRS two bf16 that are neighbours along the sum. Each sum runs in order, so no result depends on the
// threads.
#pragma once

#include "kernels/cpu/tuned/simd.h"

enum { TILE_ROWS = LANES == 16 ? 8 : 4, TILE_VECTORS = 3, TILE_COLS = TILE_VECTORS * LANES };

#ifdef PAIRS
#define WORD_TYPE TYPE_BF16
enum { PER_WORD = 2 };
#else
#define WORD_TYPE TYPE_F32
enum { PER_WORD = 1 };
#endif

static inline int weights_per_word(NumberType type) {
    return type == TYPE_BF16 ? 2 : 1;
}

// One value for each of a tile's columns.
typedef Floats TileRow[TILE_VECTORS];

// Unrolled tiles take minutes to compile where each vector operation becomes many.
#if defined(EMULATED) || defined(__SANITIZE_ADDRESS__)
#define UNROLLED_BY(count)
#else
#define UNROLLED_BY(count) PRAGMA(GCC unroll count)
#endif
#define UNROLLED UNROLLED_BY(8)
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names that it declares
#define FOR_TILE(row, vector)                                                                                          \
    UNROLLED                                                                                                           \
    for (int row = 0; (row) < TILE_ROWS; (row)++)                                                                      \
        UNROLLED                                                                                                       \
    for (int vector = 0; (vector) < TILE_VECTORS; (vector)++)
// NOLINTEND(bugprone-macro-parentheses)

INLINE Floats half_of_pairs(Floats pairs, int half) {
    return (Floats)(half ? (Words)pairs & 0xFFFF0000 : (Words)pairs << 16);
}

INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(PAIRS) && defined(X86_INTRINSICS)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(PAIRS)
    sum += half_of_pairs(a, 1) * half_of_pairs(b, 1);
    return sum + half_of_pairs(a, 0) * half_of_pairs(b, 0);
#else
    return sum + a * b;
#endif
}

// A check of each access would take most of a sanitized run, so the tile has each operand checked as a whole.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define TILE_FUNCTION [[gnu::no_sanitize("address", "undefined"), gnu::noinline, maybe_unused]] static
#define CHECK_WORDS(start, count) g_assert(!__asan_region_is_poisoned((void *)(start), 4 * (count)))
#else
#define TILE_FUNCTION INLINE
#define CHECK_WORDS(start, count)
#endif

// sums[row][col] += the sum over k of a[row * row_step + k * depth_step] * b[k * b_step + col], in the first `vectors`
// of a row. The steps count words.
TILE_FUNCTION void tile_multiply_strided(TileRow *sums, int vectors, const void *a, int64_t row_step,
                                         int64_t depth_step, const void *b, int64_t b_step, int64_t depth) {
    typedef uint32_t __attribute__((may_alias)) AnyWord;
    const AnyWord *left = a, *right = b;
    CHECK_WORDS(sums, TILE_ROWS * TILE_COLS);
    CHECK_WORDS(a, depth > 0 ? (TILE_ROWS - 1) * row_step + (depth - 1) * depth_step + 1 : 0);
    CHECK_WORDS(b, depth > 0 ? (depth - 1) * b_step + vectors * LANES : 0);
    UNROLLED_BY(4)
    for (int64_t k = 0; k < depth; k++, left += depth_step, right += b_step)
        FOR_TILE(row, vector)
            if (vector < vectors)
                sums[row][vector] = multiply_add(sums[row][vector], (Floats)(left[row * row_step] + (Words){0}),
                                                 load(right + vector * LANES));
}

INLINE void tile_multiply(TileRow *sums, int vectors, const uint32_t *a, int64_t row_step, int64_t depth_step,
                          const TileRow *b, int64_t depth) {
    tile_multiply_strided(sums, vectors, a, row_step, depth_step, b, TILE_COLS, depth);
}
