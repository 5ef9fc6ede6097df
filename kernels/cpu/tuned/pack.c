// Weights are packed as [panel of TILE_COLS outputs][word][output]. On every path a word holds two bf16, or else one
// float.
#include "kernels/cpu/tuned/path.h"
#include "kernels/cpu/tuned/shuffle.h"

// Words of a row that are moved at a time.
enum { RUN = 192 };

static void stacked_row_to_words(uint32_t *words, const Matrix *parts, int64_t row, int64_t first, int64_t count,
                                 NumberType type) {
    for (; row >= parts->rows; parts++)
        row -= parts->rows;
    const void *from = matrix_at(*parts, row, first);
    // Short runs of many rows are not fetched ahead by themselves. After a row's last comes the first of a later row.
    const char *next = first + count < parts->cols ? matrix_at(*parts, row, first + count)
                                                   : matrix_at(*parts, MIN(row + LANES, parts->rows - 1), 0);
    for (size_t i = 0; i < RUN * weights_per_word(type) * type_bytes(parts->type); i += 64)
        __builtin_prefetch(next + i, 0, 2);
    if (type != TYPE_F16 || parts->type == TYPE_F16) {
        row_convert(words, type == TYPE_BF16 ? TYPE_BF16 : TYPE_F32, from, parts->type, count);
        return;
    }
    uint16_t rounded[RUN];
    row_convert(rounded, type, from, parts->type, count);
    row_to_floats((float *)words, rounded, type, count);
}

Weights OF_PATH(pack_groups)(Device *device, const Matrix *parts, int part_count, NumberType type, int groups) {
    Weights weights = {.type = type, .inputs = parts[0].cols, .groups = groups};
    int group_parts = part_count / groups, per_word = weights_per_word(type);
    for (int i = 0; i < group_parts; i++)
        weights.outputs += parts[i].rows;
    int64_t panels = divide_up(weights.outputs, TILE_COLS), words = weights.inputs / per_word;
    weights.group_bytes = panels * words * sizeof(TileRow);
    TileRow *packed = weights.data = device->ops.allocate(device, groups * weights.group_bytes);
    if (!packed)
        return weights;
#pragma omp parallel for if (groups * panels * words * TILE_COLS > PARALLEL_VALUES)
    for (int64_t panel = 0; panel < groups * panels; panel++)
        for (int left = 0; left < TILE_COLS; left += LANES)
            for (int64_t first = 0; first < words; first += RUN) {
                int64_t output = panel % panels * TILE_COLS + left, depth = MIN(RUN, words - first);
                uint32_t runs[LANES][RUN];
                for (int i = 0; i < LANES; i++)
                    stacked_row_to_words(runs[i], parts + panel / panels * group_parts,
                                         MIN(output + i, weights.outputs - 1), first * per_word, depth * per_word,
                                         type);
                transpose_words(&packed[panel * words + first][left / LANES], TILE_COLS, runs, RUN, LANES, depth);
            }
    return weights;
}

Weights OF_PATH(pack)(Device *device, const Matrix *parts, int part_count, NumberType type) {
    return OF_PATH(pack_groups)(device, parts, part_count, type, 1);
}

// Of a value in packed weights, in bytes.
INLINE int64_t value_offset(int64_t output, int64_t input, int64_t inputs, int per_word) {
    int64_t word = (output / TILE_COLS * (inputs / per_word) + input / per_word) * TILE_COLS + output % TILE_COLS;
    return word * 4 + input % per_word * 2;
}

// A square of either layout is a run of memory. Outputs past `outputs` become zero.
INLINE void transpose_values(char *to, const char *from, int64_t outputs, int64_t inputs, int per_word) {
    static const uint32_t zero;
    for (unsigned input = 0; input < MIN(TILE_COLS, inputs); input++)
        for (unsigned output = 0; output < TILE_COLS; output++)
            memcpy(to + value_offset(output, input, 0, per_word),
                   output < outputs ? from + value_offset(input, output, 0, per_word) : (const char *)&zero,
                   4 / per_word);
}

Weights OF_PATH(transpose)(Device *device, const Weights *weights) {
    Weights turned = {
        .type = weights->type, .outputs = weights->inputs, .inputs = weights->outputs, .groups = weights->groups};
    int per_word = weights_per_word(weights->type);
    int64_t outputs = round_up(turned.outputs, TILE_COLS);
    turned.group_bytes = outputs * turned.inputs * 4 / per_word;
    turned.data = device->ops.allocate(device, turned.groups * turned.group_bytes);
    if (!turned.data)
        return turned;
#pragma omp parallel for collapse(2) if (turned.groups * outputs * turned.inputs > PARALLEL_VALUES)
    for (int64_t start = 0; start < turned.groups * outputs; start += TILE_COLS)
        for (int64_t top = 0; top < turned.inputs; top += TILE_COLS) {
            int64_t group = start / outputs, left = start % outputs;
            char *to = (char *)turned.data + value_offset(start, top, turned.inputs, per_word);
            const char *from = (const char *)weights->data + group * weights->group_bytes +
                               value_offset(top, left, weights->inputs, per_word);
            if (per_word == 2)
                transpose_values(to, from, turned.outputs - left, turned.inputs - top, 2);
            else
                transpose_values(to, from, turned.outputs - left, turned.inputs - top, 1);
        }
    return turned;
}
