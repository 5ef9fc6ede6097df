// Weights are packed as [panel of TILE_COLS outputs][word][output], and the input as [depth block][row][word].
#include <omp.h>

#include "kernels/cpu/tuned/path.h"
#include "kernels/cpu/tuned/shuffle.h"

// DEPTH words of a panel stay in the first-level cache while a block's rows pass them from the second, which is larger
// on CPUs with AVX-512.
enum {
    DEPTH = LANES == 16 ? 144 : 192,
    SHORT_BLOCK_ROWS = 128,
    BLOCK_ROWS = LANES == 16 ? 512 : SHORT_BLOCK_ROWS,
    BLOCK_PANELS = LANES == 16 ? 4 : 8,
    THREAD_BLOCKS = 6, // so that the threads end together
};

static void stacked_row_to_words(uint32_t *words, const Matrix *parts, int64_t row, int64_t first, int64_t count,
                                 NumberType type) {
    for (; row >= parts->rows; parts++)
        row -= parts->rows;
    const void *from = matrix_at(*parts, row, first);
    // Short runs of many rows are not fetched ahead by themselves. After a row's last comes the first of a later row.
    const char *next = first + count < parts->cols ? matrix_at(*parts, row, first + count)
                                                   : matrix_at(*parts, MIN(row + LANES, parts->rows - 1), 0);
    for (size_t i = 0; i < DEPTH * PER_WORD * type_bytes(parts->type); i += 64)
        __builtin_prefetch(next + i, 0, 2);
    if (type == WORD_TYPE || type == parts->type) {
        row_convert(words, WORD_TYPE, from, parts->type, count);
        return;
    }
    uint32_t rounded[DEPTH * PER_WORD];
    row_convert(rounded, type, from, parts->type, count);
    row_convert(words, WORD_TYPE, rounded, type, count);
}

Weights OF_PATH(pack_groups)(Device *device, const Matrix *parts, int part_count, NumberType type, int groups) {
#ifdef PAIRS
    if (type != TYPE_BF16)
        return pack_groups_avx512(device, parts, part_count, type, groups);
#endif
    Weights weights = {.type = type, .inputs = parts[0].cols, .groups = groups};
    int group_parts = part_count / groups;
    for (int i = 0; i < group_parts; i++)
        weights.outputs += parts[i].rows;
    int64_t panels = divide_up(weights.outputs, TILE_COLS), words = weights.inputs / PER_WORD;
    weights.group_bytes = panels * words * sizeof(TileRow);
    TileRow *packed = weights.data = device->ops.allocate(device, groups * weights.group_bytes);
    if (!packed)
        return weights;
#pragma omp parallel for if (groups * panels * words * TILE_COLS > PARALLEL_VALUES)
    for (int64_t panel = 0; panel < groups * panels; panel++)
        for (int left = 0; left < TILE_COLS; left += LANES)
            for (int64_t first = 0; first < words; first += DEPTH) {
                int64_t output = panel % panels * TILE_COLS + left, depth = MIN(DEPTH, words - first);
                uint32_t runs[LANES][DEPTH];
                for (int i = 0; i < LANES; i++)
                    stacked_row_to_words(runs[i], parts + panel / panels * group_parts,
                                         MIN(output + i, weights.outputs - 1), first * PER_WORD, depth * PER_WORD,
                                         type);
                transpose_words(&packed[panel * words + first][left / LANES], TILE_COLS, runs, DEPTH, LANES, depth);
            }
    return weights;
}

Weights OF_PATH(pack)(Device *device, const Matrix *parts, int part_count, NumberType type) {
    return OF_PATH(pack_groups)(device, parts, part_count, type, 1);
}

// Where a value lies in packed weights.
static inline int64_t value_index(int64_t output, int64_t input, int64_t inputs) {
    return ((output / TILE_COLS * (inputs / PER_WORD) + input / PER_WORD) * TILE_COLS + output % TILE_COLS) * PER_WORD +
           input % PER_WORD;
}

Weights OF_PATH(transpose)(Device *device, const Weights *weights) {
#ifdef PAIRS
    if (weights->type != TYPE_BF16)
        return transpose_avx512(device, weights);
    typedef uint16_t Value;
#else
    typedef uint32_t Value;
#endif
    Weights turned = {
        .type = weights->type, .outputs = weights->inputs, .inputs = weights->outputs, .groups = weights->groups};
    int64_t outputs = round_up(turned.outputs, TILE_COLS);
    const Value *from = weights->data;
    turned.group_bytes = outputs * turned.inputs * sizeof *from;
    Value *to = turned.data = device->ops.allocate(device, turned.groups * turned.group_bytes);
    if (!to)
        return turned;
#pragma omp parallel for collapse(2) if (turned.groups * outputs * turned.inputs > PARALLEL_VALUES)
    for (int64_t start = 0; start < turned.groups * outputs; start += TILE_COLS)
        for (int64_t top = 0; top < turned.inputs; top += TILE_COLS) {
            // A square of either layout is a run of memory.
            int64_t group = start / outputs, left = start % outputs;
            Value *to_square = to + value_index(start, top, turned.inputs);
            const Value *from_square =
                from + group * weights->group_bytes / sizeof *from + value_index(top, left, weights->inputs);
            for (unsigned input = 0; input < MIN(TILE_COLS, turned.inputs - top); input++)
                for (unsigned output = 0; output < TILE_COLS; output++)
                    to_square[value_index(output, input, 0)] =
                        left + output < turned.outputs ? from_square[value_index(input, output, 0)] : 0;
        }
    return turned;
}

typedef struct {
    Matrix out;
    const uint32_t *in;
    const TileRow *weights;
    const float *bias;
    bool accumulate;
    int64_t words, padded_rows;
} Product;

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
    const TileRow *weights = product->weights + panel * product->words + first;
    const uint32_t *in = product->in + first * product->padded_rows;
    Matrix out = product->out;
    int64_t depth = MIN(DEPTH, product->words - first), left = panel * TILE_COLS;
    int64_t fetch_bytes = round_up(divide_up(MIN(DEPTH, product->words) * sizeof(TileRow) * TILE_ROWS, rows), 64);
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

// One row is as fast as its weights arrive, so each thread reads its share of them as one stream. The sums have the
// order of a tile's.
static void multiply_row(const Product *product, int64_t panels) {
    enum { FETCH_AHEAD = 4096 };
#pragma omp parallel for if (panels * product->words * TILE_COLS > 2 * PARALLEL_VALUES)
    for (int64_t panel = 0; panel < panels; panel++) {
        const TileRow *weights = product->weights + panel * product->words;
        TileRow sums = {0};
        for (int64_t k = 0; k < product->words; k++) {
            UNROLLED
            for (int vector = 0; vector < TILE_VECTORS; vector++) {
                if (vector * sizeof(Floats) % 64 == 0)
                    __builtin_prefetch((const char *)&weights[k][vector] + FETCH_AHEAD);
                sums[vector] = multiply_add(sums[vector], (Floats)(product->in[k] + (Words){0}), weights[k][vector]);
            }
        }
        TileRow values = {sums[0], sums[1], sums[2]};
        store_row(product, values, 0, panel * TILE_COLS);
    }
}

static void multiply_block(const Product *product, int64_t top, int64_t rows, int64_t first_panel, int panels) {
    TileRow partial[BLOCK_PANELS][BLOCK_ROWS];
    int64_t words = product->words;
    const TileRow *weights = product->weights + first_panel * words;
    for (int64_t first = 0; first < words; first += DEPTH)
        for (int panel = 0; panel < panels; panel++) {
            const TileRow *upcoming = panel + 1 < panels      ? weights + (panel + 1) * words + first
                                      : first + DEPTH < words ? weights + first + DEPTH
                                                              : weights + panels * words;
            multiply_panel(product, partial[panel], top, rows, first_panel + panel, first, (const char *)upcoming);
        }
}

void OF_PATH(matmul)(Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias,
                     bool accumulate) {
#ifdef PAIRS
    if (weights->type != TYPE_BF16) {
        matmul_avx512(device, out, in, weights, bias, accumulate);
        return;
    }
#endif
    int64_t words = in.cols / PER_WORD, rows = round_up(in.rows, TILE_ROWS);
    uint32_t *packed = cpu_scratch(device, rows * round_up(words, DEPTH) * sizeof *packed);
    if (!packed)
        return;
    Product product = {out, packed, weights->data, bias, accumulate, words, rows};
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
