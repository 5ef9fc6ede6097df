// Small f32 matrices of one head, which stay in the cache, and their products.
#pragma once

#include "kernels/cpu/tuned/tile.h"

// An odd number of cache lines, so that a column of rows spreads over the cache's sets.
enum { PITCH = DELTA_SIZE_MAX + 16 };

// A row that holds `size` values is zero from there to the end of that vector.
typedef float Row[PITCH];

INLINE void store_some(float *to, int count, Floats x) {
    if (count >= LANES)
        store(to, x);
    else
        memcpy(to, &x, count * sizeof *to);
}

INLINE float row_dot(const float *a, const float *b, int size) {
    return (float)floats_dot(a, b, round_up(size, LANES));
}

// to = from * factors[row] * sign
static inline void rows_scale(Row *to, Row *from, const float *factors, float sign, int rows, int cols) {
    for (int row = 0; row < rows; row++)
        for (int col = 0; col < cols; col += LANES)
            store(&to[row][col], load(&from[row][col]) * (factors[row] * sign));
}

// Alternates the values of the first or the second halves of two vectors.
INLINE Floats interleave(Floats a, Floats b, int half) {
    Ints from;
    UNROLLED_BY(16)
    for (int i = 0; i < LANES; i++)
        from[i] = i % 2 * LANES + (half * LANES + i) / 2;
#ifdef __clang__
    Floats mixed;
    for (int i = 0; i < LANES; i++)
        mixed[i] = (from[i] < LANES ? a : b)[from[i] % LANES];
    return mixed;
#else
    return __builtin_shuffle(a, b, from); // GCC does not find the permutation in a loop
#endif
}

// In whole squares of LANES.
static inline void rows_transpose(Row *to, Row *from, int rows, int cols) {
    for (int top = 0; top < rows; top += LANES)
        for (int left = 0; left < cols; left += LANES) {
            Floats square[LANES], next[LANES];
            UNROLLED_BY(16)
            for (int i = 0; i < LANES; i++)
                square[i] = load(&from[top + i][left]);
            UNROLLED_BY(4)
            for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED_BY(16)
                for (int i = 0; i < LANES; i++)
                    next[i] = interleave(square[i / 2], square[(LANES + i) / 2], i % 2);
                UNROLLED_BY(16)
                for (int i = 0; i < LANES; i++)
                    square[i] = next[i];
            }
            UNROLLED_BY(16)
            for (int i = 0; i < LANES; i++)
                store(&to[left + i][top], square[i]);
        }
}

// How a product reads its left operand. A LOWER one is square, and zero above its diagonal.
enum { AS_IS = 0, TRANSPOSED = 1, LOWER = 2 };

INLINE void multiply_panel(Row *out, float keep, Row *a, bool transposed, bool lower, Row *b, int rows, int left,
                           int vectors, int depth) {
    for (int top = 0; top < rows; top += TILE_ROWS) {
        int first = lower && transposed ? top : 0, end = lower && !transposed ? top + TILE_ROWS : depth;
        TileRow sums[TILE_ROWS];
        FOR_TILE(row, vector)
            sums[row][vector] =
                vector < vectors && keep ? keep * load(&out[top + row][left + vector * LANES]) : splat(0);
        tile_multiply_strided(sums, vectors, (float *)a + (transposed ? first * PITCH + top : top * PITCH + first),
                              transposed ? 1 : PITCH, transposed ? PITCH : 1, (float *)b + first * PITCH + left, PITCH,
                              end - first);
        FOR_TILE(row, vector)
            if (vector < vectors)
                store(&out[top + row][left + vector * LANES], sums[row][vector]);
    }
}

INLINE void multiply_panels(Row *out, float keep, Row *a, bool transposed, bool lower, Row *b, int rows, int cols,
                            int depth) {
    int left = 0;
    for (; cols - left > 2 * LANES; left += TILE_COLS)
        multiply_panel(out, keep, a, transposed, lower, b, rows, left, TILE_VECTORS, depth);
    if (cols - left > LANES)
        multiply_panel(out, keep, a, transposed, lower, b, rows, left, 2, depth);
    else if (cols > left)
        multiply_panel(out, keep, a, transposed, lower, b, rows, left, 1, depth);
}

// out[rows, cols] = keep out + a b[depth, cols], where `rows` is a multiple of TILE_ROWS. If `keep` is 0, `out` is not
// read.
__attribute__((noinline, unused)) static void rows_multiply(Row *out, float keep, Row *a, int form, Row *b, int rows,
                                                            int cols, int depth) {
    if (form & TRANSPOSED)
        multiply_panels(out, keep, a, true, form & LOWER, b, rows, cols, depth);
    else
        multiply_panels(out, keep, a, false, form & LOWER, b, rows, cols, depth);
}
