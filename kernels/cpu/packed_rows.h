// Appending to a packed layer and reading it back. The plain device and each tuned one compile it, without fused
// multiply-adds.
#pragma once

#include "kernels/math/packed_append.h"
#include "kernels/ops.h"

static void append_block(const PackedLayer *layer, Matrix in, int cell, StripKind kind, int64_t block) {
    float x[HEAD_SIZE_MAX] = {0};
    uint32_t headers[HEAD_SIZE_MAX] = {0};
    Appender appender = appender_of(layer, cell, in, x, headers);
    PackedStrip strip = strip_of(layer->shape, appender.cell, kind);
    PositionSpan news = strip_news(layer->shape, kind, appender.start, appender.end);
    for (int token = 0; token < BLOCK_TOKENS; token++) {
        int64_t position = new_position(&strip, news, block, token);
        if (position >= 0) {
            appender_encode(&appender, &strip, kind, position);
            appender_write(&appender, &strip, position);
        }
    }
}

static void append_rows(const PackedLayer *layer, Matrix in, bool parallel) {
    int64_t start = layer->length - in.rows, groups = strip_new_groups(layer->shape, start, layer->length);
    int cells = packed_cell_count(layer);
    for (int cell = 0; cell < layer->key_cells; cell++)
        for (int64_t group = 0; group < groups && range_slots(layer->shape, &layer->cells[cell]); group++) {
            float x[HEAD_SIZE_MAX] = {0}, low[HEAD_SIZE_MAX] = {0}, high[HEAD_SIZE_MAX] = {0};
            Appender appender = appender_of(layer, cell, in, x, NULL);
            append_ranges(&appender, group, low, high);
        }
#pragma omp parallel if (parallel)
    for (StripKind kind = 0; kind < STRIP_COUNT; kind++) {
        int64_t blocks = strip_new_blocks(layer->shape, kind, start, layer->length);
#pragma omp for
        for (int64_t item = 0; item < blocks * cells; item++)
            append_block(layer, in, (int)(item % cells), kind, item / cells);
    }
}

static void read_rows(Matrix out, const PackedLayer *layer, int64_t first, bool parallel) {
#pragma omp parallel for if (parallel)
    for (int64_t row = 0; row < out.rows; row++)
        for (int cell = 0; cell < packed_cell_count(layer); cell++)
            packed_read_vector(matrix_at(out, row, cell * layer->shape.size), layer, cell, first + row);
}
