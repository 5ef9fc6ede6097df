// Products with the weights of pack.c. The input is packed as [depth block][row][word].
#include <omp.h>

#include "kernels/cpu/tuned/path.h"
#include "kernels/cpu/tuned/tile.h"

// DEPTH words of a panel stay in the first-level cache while a block's rows pass them from the second, which is larger
// on CPUs with AVX-512.
enum {
    DEPTH = LANES == 16 ? 144 : 192,
    SHORT_BLOCK_ROWS = 128,
    BLOCK_ROWS = LANES == 16 ? 512 : SHORT_BLOCK_ROWS,
    BLOCK_PANELS = LANES == 16 ? 4 : 8,
    THREAD_BLOCKS = 6, // so that the threads end together
};

typedef struct {
    Matrix out;
    const uint32_t *in;
    const TileRow *weights;
    const float *bias;
    bool accumulate;
    int64_t words, padded_rows;
    bool widens; // each word of the weights holds two bf16, and meets two of the input
} Product;

static const TileRow *weights_at(const Product *product, int64_t panel, int64_t word) {
    return product->weights + ((panel * product->words + word) >> product->widens);
}

static const TileRow *widen(TileRow *wide, const TileRow *pairs, int64_t depth) {
    for (int64_t k = 0; k < depth / 2; k++)
        for (int vector = 0; vector < TILE_VECTORS; vector++) {
            wide[2 * k][vector] = half_of_pairs(pairs[k][vector], 0);
            wide[2 * k + 1][vector] = half_of_pairs(pairs[k][vector], 1);
        }
    return wide;
}

// `sums` is changed too.
static void store_row(const Product *product, Floats *sums, int64_t row, int64_t left) {
    int64_t cols = MIN(TILE_COLS, product->out.cols - left);
    float *values = (float *)sums;
    void *out = matrix_at(product->out, row, left);
    if (product->bias)
        for (int64_t col = 0; col < cols; col++)
            values[col] += product->bias[left + col];
    if (product->accumulate)
        for (int64_t col = 0; col < cols; col++)
            ((float *)out)[col] += values[col];
    else
        row_from_floats(out, product->out.type, values, cols);
}

// Some rows against one panel, over the words from `first` on. `partial` carries their sums to the next words.
// Meanwhile it fetches `upcoming`, the next stretch of weights, which would otherwise be waited for.
static void multiply_panel(const Product *product, TileRow *partial, int64_t top, int64_t rows, int64_t panel,
                           int64_t first, const char *upcoming) {
    const uint32_t *in = product->in + first * product->padded_rows;
    Matrix out = product->out;
    int64_t depth = MIN(DEPTH, product->words - first), left = panel * TILE_COLS;
    TileRow wide[DEPTH];
    const TileRow *weights = weights_at(product, panel, first);
    if (product->widens)
        weights = widen(wide, weights, depth);
    int64_t stretch_bytes = MIN(DEPTH, product->words) * sizeof(TileRow) >> product->widens;
    int64_t fetch_bytes = round_up(divide_up(stretch_bytes * TILE_ROWS, rows), 64);
    bool is_last = first + depth == product->words;
    bool stores_tiles = is_last && out.type == TYPE_F32 && left + TILE_COLS <= out.cols;
    for (int64_t end = top + rows; top < end; top += TILE_ROWS, partial += TILE_ROWS) {
        for (const char *fetched = upcoming + fetch_bytes; upcoming < fetched; upcoming += 64)
            __builtin_prefetch(upcoming, 0, 2);
        bool is_whole = stores_tiles && top + TILE_ROWS <= out.rows;
        float *to = is_whole ? matrix_at(out, top, left) : NULL;
        for (int row = 0; is_whole && row < TILE_ROWS; row++)
            for (int col = 0; col < TILE_COLS; col += 16)
                __builtin_prefetch(to + row * out.stride + col, 1, 2);
        TileRow sums[TILE_ROWS];
        FOR_TILE(row, vector)
            sums[row][vector] = first ? partial[row][vector] : splat(0);
        tile_multiply(sums, TILE_VECTORS, in + top * DEPTH, DEPTH, 1, weights, depth);
        if (!is_whole) {
            FOR_TILE(row, vector)
                partial[row][vector] = sums[row][vector];
            for (int row = 0; is_last && row < MIN(TILE_ROWS, out.rows - top); row++)
                store_row(product, partial[row], top + row, left);
            continue;
        }
        if (product->bias)
            FOR_TILE(row, vector)
                sums[row][vector] += load(product->bias + left + vector * LANES);
        if (product->accumulate)
            FOR_TILE(row, vector)
                sums[row][vector] += load(to + row * out.stride + vector * LANES);
        FOR_TILE(row, vector)
            store(to + row * out.stride + vector * LANES, sums[row][vector]);
    }
}

// The sums have the order of a tile's.
INLINE void multiply_row_by_panel(const Product *product, int64_t panel, bool widens) {
    enum { FETCH_AHEAD = 4096 };
    const TileRow *weights = weights_at(product, panel, 0);
    const uint32_t *in = product->in;
    TileRow sums = {};
    for (int64_t k = 0; k < product->words >> widens; k++, in += 1 + widens) {
        UNROLLED
        for (int vector = 0; vector < TILE_VECTORS; vector++) {
            Floats word = weights[k][vector];
            if (vector * sizeof(Floats) % 64 == 0)
                __builtin_prefetch((const char *)&weights[k][vector] + FETCH_AHEAD);
            for (int half = 0; half <= widens; half++)
                sums[vector] = multiply_add(sums[vector], (Floats)(in[half] + (Words){}),
                                            widens ? half_of_pairs(word, half) : word);
        }
    }
    TileRow values = {sums[0], sums[1], sums[2]};
    store_row(product, values, 0, panel * TILE_COLS);
}

// One row is as fast as its weights arrive, so each thread reads its share of them as one stream.
static void multiply_row(const Product *product, int64_t panels) {
#pragma omp parallel for if (panels * product->words * TILE_COLS > 2 * PARALLEL_VALUES)
    for (int64_t panel = 0; panel < panels; panel++)
        if (product->widens)
            multiply_row_by_panel(product, panel, true);
        else
            multiply_row_by_panel(product, panel, false);
}

static void multiply_block(const Product *product, int64_t top, int64_t rows, int64_t first_panel, int panels) {
    TileRow partial[BLOCK_PANELS][BLOCK_ROWS];
    int64_t words = product->words;
    for (int64_t first = 0; first < words; first += DEPTH)
        for (int panel = 0; panel < panels; panel++) {
            const TileRow *upcoming = panel + 1 < panels      ? weights_at(product, first_panel + panel + 1, first)
                                      : first + DEPTH < words ? weights_at(product, first_panel, first + DEPTH)
                                                              : weights_at(product, first_panel + panels, 0);
            multiply_panel(product, partial[panel], top, rows, first_panel + panel, first, (const char *)upcoming);
        }
}

void OF_PATH(matmul)(Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias,
                     bool accumulate) {
#ifdef PAIRS
    if (in.type != TYPE_BF16) {
        matmul_avx512(device, out, in, weights, bias, accumulate);
        return;
    }
#endif
    int64_t words = in.cols / PER_WORD, rows = round_up(in.rows, TILE_ROWS);
    uint32_t *packed = cpu_scratch(device, rows * round_up(words, DEPTH) * sizeof *packed);
    if (!packed)
        return;
    Product product = {out,        packed, weights->data, bias,
                       accumulate, words,  rows,          weights_per_word(weights->type) > PER_WORD};
    if (in.rows == 1) {
        row_convert(packed, WORD_TYPE, in.data, in.type, in.cols);
        multiply_row(&product, divide_up(weights->outputs, TILE_COLS));
        return;
    }
    int64_t panels = divide_up(weights->outputs, TILE_COLS), wanted_blocks = THREAD_BLOCKS * omp_get_max_threads();
    int64_t row_blocks =
        CLAMP(divide_up(wanted_blocks, panels), divide_up(rows, BLOCK_ROWS), divide_up(rows, SHORT_BLOCK_ROWS));
    int64_t block_rows = round_up(divide_up(rows, row_blocks), TILE_ROWS);
    int64_t block_panels = CLAMP(panels * row_blocks / wanted_blocks, 1, BLOCK_PANELS);
#pragma omp parallel if (rows * words * panels > PARALLEL_VALUES)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            for (int64_t first = 0; first < words; first += DEPTH)
                row_convert(packed + first * rows + row * DEPTH, WORD_TYPE,
                            matrix_at(in, MIN(row, in.rows - 1), first * PER_WORD), in.type,
                            MIN(DEPTH, words - first) * PER_WORD);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t panel = 0; panel < panels; panel += block_panels)
            for (int64_t top = 0; top < rows; top += block_rows)
                multiply_block(&product, top, MIN(block_rows, rows - top), panel, MIN(block_panels, panels - panel));
    }
}
