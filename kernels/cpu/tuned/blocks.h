// What attention's forward and backward passes share: blocks of vectors that are broadcast against a panel.
#pragma once

#include "kernels/cpu/tuned/shuffle.h"

enum { BLOCK_VECTORS = 128, BLOCK_WORDS = BLOCK_VECTORS / PER_WORD };

// The vectors of `group` neighbouring heads, numbered row by row. Numbers past the end repeat the last.
typedef struct {
    Matrix matrix;
    int head_size, group, first_head;
} Vectors;

static inline int64_t vectors_count(Vectors vectors) {
    return vectors.matrix.rows * vectors.group;
}

static inline void *vectors_at(Vectors vectors, int64_t number) {
    uint32_t place = (uint32_t)MIN(number, vectors_count(vectors) - 1), group = vectors.group;
    return matrix_at(vectors.matrix, place / group, (vectors.first_head + place % group) * vectors.head_size);
}

static inline void vectors_load(uint32_t *words, Vectors vectors, int64_t number) {
    row_convert(words, WORD_TYPE, vectors_at(vectors, number), vectors.matrix.type, vectors.head_size);
}

// A word for each value of a head, from PER_WORD neighbouring vectors.
static inline void vectors_load_across(uint32_t *restrict words, Vectors vectors, int64_t first) {
#ifdef PAIRS
    const uint16_t *low = vectors_at(vectors, first), *high = vectors_at(vectors, first + 1);
    for (int i = 0; i < vectors.head_size; i++)
        words[i] = low[i] | (uint32_t)high[i] << 16;
#else
    vectors_load(words, vectors, first);
#endif
}

// A panel of TILE_COLS vectors from `first` on, as [word][vector].
static inline void panel_load(TileRow *panel, Vectors vectors, int64_t first) {
    int words = vectors.head_size / PER_WORD;
    uint32_t rows[TILE_COLS * HEAD_SIZE_MAX / PER_WORD];
    for (int col = 0; col < TILE_COLS; col++)
        vectors_load(rows + col * words, vectors, first + col);
    transpose_words(panel, TILE_COLS, rows, words, TILE_COLS, words);
}

// Writes sums [value][vector], each times its vector's factor, to those vectors from `first` on that exist.
static inline void panel_store(Vectors vectors, int64_t first, const TileRow *sums, const Floats *factors) {
    int size = vectors.head_size;
    float rows[TILE_COLS * HEAD_SIZE_MAX];
    transpose_words(rows, size, sums, TILE_COLS, size, TILE_COLS);
    for (int col = 0; col < MIN(TILE_COLS, vectors_count(vectors) - first); col++) {
        float *values = rows + col * size, factor = factors[col / LANES][col % LANES];
        for (int i = 0; i < size; i++)
            values[i] *= factor;
        row_from_floats(vectors_at(vectors, first + col), vectors.matrix.type, values, size);
    }
}

// For tile_dots: [vector][word].
static inline void block_pack_rows(uint32_t *to, Vectors vectors, int64_t block) {
    for (int i = 0; i < BLOCK_VECTORS; i++)
        vectors_load(to + i * (vectors.head_size / PER_WORD), vectors, block * BLOCK_VECTORS + i);
}

// For block_mix: [tile of the head][word of vectors][TILE_ROWS].
static inline void block_pack_columns(uint32_t *to, Vectors vectors, int64_t block) {
    for (int word = 0; word < BLOCK_WORDS; word++) {
        uint32_t words[HEAD_SIZE_MAX];
        vectors_load_across(words, vectors, block * BLOCK_VECTORS + word * PER_WORD);
        for (int top = 0; top < vectors.head_size; top += TILE_ROWS)
            memcpy(to + top * BLOCK_WORDS + word * TILE_ROWS, words + top, TILE_ROWS * sizeof *words);
    }
}

// dots[i] is the block's vector first + i against the panel, for TILE_ROWS of them. Tiles are short, so
// this and block_mix each fetch the next one's start from the second-level cache.
INLINE void tile_dots(TileRow *dots, const uint32_t *rows, int first, const TileRow *panel, int head_size) {
    int words = head_size / PER_WORD;
    for (int i = 0; i < TILE_ROWS * words; i += 16)
        __builtin_prefetch(rows + (first + TILE_ROWS) * words + i);
    FOR_TILE(row, vector)
        dots[row][vector] = splat(0);
    tile_multiply(dots, TILE_VECTORS, rows + first * words, words, 1, panel, words);
}

// Adds `count` of a block's vectors times `weights`, which are words. `first` and `count` are multiples of TILE_ROWS.
static inline void block_mix(TileRow *mixed, const uint32_t *columns, int first, int count, const TileRow *weights,
                             int head_size) {
    for (int top = 0; top < head_size; top += TILE_ROWS) {
        TileRow sums[TILE_ROWS];
        FOR_TILE(row, vector)
            sums[row][vector] = mixed[top + row][vector];
        FOR_TILE(row, vector)
            __builtin_prefetch(&mixed[top + TILE_ROWS + row][vector]);
        tile_multiply(sums, TILE_VECTORS, columns + top * BLOCK_WORDS + first / PER_WORD * TILE_ROWS, 1, TILE_ROWS,
                      weights, count / PER_WORD);
        FOR_TILE(row, vector)
            mixed[top + row][vector] = sums[row][vector];
    }
}

// power_of_two for weights that become words. With PAIRS it is within 1e-4, a fortieth of their rounding.
INLINE Floats word_power_of_two(Floats x) {
#ifdef PAIRS
    const float round_to_integer = 0x1.8p23f;
    x = maximum(splat(-64), x);
    Floats shifted = x + round_to_integer, f = x - (shifted - round_to_integer);
    Floats p = 0.99992807f + f * (0.69326099f + f * (0.24261112f + f * 0.05517167f));
    return (Floats)((Words)p + ((Words)shifted << 23));
#else
    return power_of_two(x);
#endif
}

// One word a lane from PER_WORD floats a lane. Ties round away from zero, which is cheaper than to even.
INLINE Floats to_words(const Floats values[PER_WORD]) {
#ifdef PAIRS
    return (Floats)(((Words)values[0] + 0x8000) >> 16 | (((Words)values[1] + 0x8000) & 0xFFFF0000));
#else
    return values[0];
#endif
}

// The keys that a query reads in one sweep.
typedef struct {
    int64_t lowest, highest;
} Ages;

static inline Ages ages_read(const Attention *call, bool recent) {
    int64_t oldest = call->window ? call->window - 1 : INT32_MAX;
    return recent ? (Ages){0, MIN(call->recent - 1, oldest)} : (Ages){call->recent, oldest};
}

INLINE Ints ages_contain(Ages ages, Ints age) {
    return (age >= (int32_t)ages.lowest) & (age <= (int32_t)ages.highest);
}

// Words of values that are neighbours in the lanes.
INLINE void store_along_lanes(uint32_t *to, Floats values) {
#ifdef PAIRS
    typedef uint16_t Narrow __attribute__((vector_size(2 * LANES)));
    Narrow rounded = __builtin_convertvector(((Words)values + 0x8000) >> 16, Narrow);
    memcpy(to, &rounded, sizeof rounded);
#else
    store(to, values);
#endif
}
