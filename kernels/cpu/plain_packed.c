#include <glib.h>

#include "kernels/cpu/packed_rows.h"
#include "kernels/cpu/plain.h"

static void packed_append([[maybe_unused]] Device *device, const PackedLayer *layer, Matrix in) {
    append_rows(layer, in, false);
}

static void packed_read([[maybe_unused]] Device *device, Matrix out, const PackedLayer *layer, int64_t first) {
    read_rows(out, layer, first, false);
}

// The key or value itself.
static void restore(double *x, const PackedAttention *call, int number, int64_t position) {
    const PackedCell *cell = &call->layer.cells[number];
    int size = call->layer.shape.size, pairs = cell_is_before_rope(cell) ? (int)call->rope.table.cols / 2 : 0;
    float held[HEAD_SIZE_MAX] = {0};
    packed_read_vector(held, &call->layer, number, position);
    for (int row = 0; row < size; row++) {
        x[row] = cell->inverse ? cell->centre[row] : held[row];
        for (int col = 0; cell->inverse && col < size; col++)
            x[row] += (double)cell->inverse[row * size + col] * held[col];
    }
    for (int i = 0; i < pairs; i++) {
        RopePair pair = rope_pair(i, pairs, size, call->rope.interleaved);
        double left = x[pair.left], right = x[pair.right];
        double cosine = matrix_get(call->rope.table, position, i),
               sine = matrix_get(call->rope.table, position, pairs + i);
        x[pair.left] = left * cosine - right * sine;
        x[pair.right] = right * cosine + left * sine;
    }
}

static void attend(const PackedAttention *call, int kv_head) {
    const PackedLayer *layer = &call->layer;
    int size = layer->shape.size, group = call->heads / layer->key_cells;
    int key_parts = packed_key_parts(layer), value_parts = packed_value_parts(layer);
    int64_t first = packed_first_held(layer->shape, layer->length), count = layer->length - first;
    g_autofree double *weights = g_new0(double, group *count), *mixed = g_new0(double, group * value_parts * size);
    double x[HEAD_SIZE_MAX] = {0};
    for (int64_t token = 0; token < count; token++)
        for (int part = 0; part < key_parts; part++) {
            restore(x, call, kv_head + part, first + token);
            for (int query = 0; query < group; query++)
                for (int i = 0; i < size; i++)
                    weights[query * count + token] +=
                        x[i] * matrix_get(call->queries, 0, ((kv_head * group + query) * key_parts + part) * size + i);
        }
    for (double *row = weights; row < weights + group * count; row += count) {
        double max = -INFINITY, sum = 0;
        for (int64_t token = 0; token < count; token++)
            max = fmax(max, row[token]);
        for (int64_t token = 0; token < count; token++)
            sum += row[token] = exp(call->scale * (row[token] - max));
        for (int64_t token = 0; token < count; token++)
            row[token] /= sum;
    }
    for (int64_t token = 0; token < count; token++)
        for (int part = 0; part < value_parts; part++) {
            restore(x, call, packed_value_cell(layer, kv_head, part), first + token);
            for (int query = 0; query < group; query++)
                for (int i = 0; i < size; i++)
                    mixed[(query * value_parts + part) * size + i] += weights[query * count + token] * x[i];
        }
    for (int i = 0; i < group * value_parts * size; i++)
        matrix_set(call->out, 0, kv_head * group * value_parts * size + i, mixed[i]);
}

static void packed_attention([[maybe_unused]] Device *device, const PackedAttention *call) {
    for (int kv_head = 0; kv_head < call->layer.key_cells; kv_head++)
        attend(call, kv_head);
}

void plain_install_packed(Ops *ops) {
    ops->packed_append = packed_append;
    ops->packed_read = packed_read;
    ops->packed_attention = packed_attention;
}
