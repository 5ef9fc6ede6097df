#include "output/thumbnail.h"

enum { SIDE_MIN = 16, SIDE_MAX = 64, STACK_PIXELS = 640000 };

static size_t matrix_count(const LayerStack *stack) {
    return (size_t)stack->attention_layers->len * stack->heads->len;
}

int thumbnail_side(const LayerStack *stack) {
    int64_t side = (int64_t)sqrt((double)STACK_PIXELS / (double)MAX(matrix_count(stack), 1));
    return (int)MIN(CLAMP(side, SIDE_MIN, SIDE_MAX), MIN(stack->queries, stack->keys));
}

size_t thumbnails_pixels(const LayerStack *stack) {
    return matrix_count(stack) * thumbnail_side(stack) * thumbnail_side(stack);
}

static void keep_highest(int16_t *restrict highest, const int16_t *restrict values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        highest[i] = MAX(highest[i], values[i]);
}

// Where a pixel's queries or keys begin, among the `count` from `first` on that a block has of `all`.
static int64_t band_start(int pixel, int side, int64_t all, int64_t first, int64_t count) {
    return CLAMP(pixel * all / side - first, 0, count);
}

GByteArray *thumbnail_of_block(const LayerStack *stack, RowBlock block, Matrix values) {
    int side = thumbnail_side(stack);
    int16_t *pixels = g_new0(int16_t, side *side);
#pragma omp parallel for schedule(dynamic)
    for (int y = 0; y < side; y++) {
        int64_t row = band_start(y, side, stack->queries, block.first_row, block.rows),
                end = band_start(y + 1, side, stack->queries, block.first_row, block.rows);
        if (row == end)
            continue;
        g_autofree int16_t *highest = g_new0(int16_t, block.keys);
        for (; row < end; row++)
            keep_highest(highest, matrix_at(values, row, 0), block.keys);
        int64_t key = 0;
        for (int x = 0; x < side; x++)
            for (end = band_start(x + 1, side, stack->keys, block.first_key, block.keys); key < end; key++)
                pixels[y * side + x] = MAX(pixels[y * side + x], highest[key]);
    }
    return g_byte_array_new_take((uint8_t *)pixels, sizeof *pixels * side * side);
}

void thumbnail_merge(const LayerStack *stack, int layer, int head, const GByteArray *thumbnail) {
    int64_t pixels = thumbnail->len / sizeof(int16_t);
    keep_highest(stack->thumbnails + (layer * stack->heads->len + head) * pixels, (const int16_t *)thumbnail->data,
                 pixels);
}
