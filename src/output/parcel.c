#include "output/parcel.h"

#include <string.h>

#include "output/deflate.h"

enum { STRIP_VALUES = 1 << 17 };

GArray *parcel_corners(const LayerStack *stack, int window, RowBlock block) {
    GArray *corners = g_array_new(FALSE, FALSE, sizeof(Corner));
    for (int64_t row = block.first_row; row < block.first_row + block.rows; row += CHUNK_SIDE) {
        RowBlock band = layer_stack_block(stack, window, row, CHUNK_SIDE);
        for (int64_t col = band.first_key; col < band.first_key + band.keys; col += CHUNK_SIDE)
            g_array_append_vals(corners, &(Corner){row, col}, 1);
    }
    return corners;
}

static void pack_chunk(GByteArray *to, const LayerStack *stack, RowBlock block, Matrix values, Corner corner) {
    int64_t row = corner.row - block.first_row, col = corner.col - block.first_key;
    values = matrix_rows(values, row, MIN(CHUNK_SIDE, block.rows - row));
    values = matrix_cols(values, col, MIN(CHUNK_SIDE, block.keys - col));
    deflate_chunk(to, values, MIN(CHUNK_SIDE, stack->queries), MIN(CHUNK_SIDE, stack->keys));
}

static void pack_strip(GByteArray *to, const LayerStack *stack, RowBlock block, Matrix values) {
    Matrix whole = matrix_dense(values.data, TYPE_F16, values.rows, stack->keys);
    g_autofree void *widened = NULL;
    if (values.stride != whole.stride) {
        widened = g_malloc0(matrix_bytes(whole));
        whole.data = widened;
        for (int64_t row = 0; row < values.rows; row++)
            memcpy(matrix_at(whole, row, block.first_key), matrix_at(values, row, 0), values.cols * sizeof(uint16_t));
    }
    deflate_strip(to, whole.data, matrix_bytes(whole));
}

GPtrArray *parcel_of_attention(const LayerStack *stack, int window, RowBlock block, Matrix values, bool for_npz) {
    g_autoptr(GArray) corners = parcel_corners(stack, window, block);
    int64_t strip_rows = divide_up(STRIP_VALUES, stack->keys);
    int64_t chunks = corners->len, pieces = chunks + (for_npz ? divide_up(block.rows, strip_rows) : 0);
    GPtrArray *parcel = g_ptr_array_new_with_free_func((GDestroyNotify)g_byte_array_unref);
    g_ptr_array_set_size(parcel, (int)pieces);
#pragma omp parallel for schedule(dynamic)
    for (int64_t piece = pieces - 1; piece >= 0; piece--) { // the last strips are the longest work
        GByteArray *to = parcel->pdata[piece] = g_byte_array_new();
        int64_t row = (piece - chunks) * strip_rows;
        if (piece < chunks)
            pack_chunk(to, stack, block, values, g_array_index(corners, Corner, piece));
        else
            pack_strip(to, stack, block, matrix_rows(values, row, MIN(strip_rows, block.rows - row)));
    }
    return parcel;
}
