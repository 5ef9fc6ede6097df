// A case fills a layer with the device's own packed_append, so both lists check that too.
#include "kernels/check/trial.h"

typedef struct {
    PackedShape shape;
    int length, last_rows; // the first append leaves so many, which then come one at a time
    int first_format, key_cells, value_cells;
    bool latent;
    int group, rope_cols; // for attention
} Setting;

static PackedCell cell_new(Trial *trial, PackedShape shape, Format format, bool keys, const float *scales) {
    if (format.kind == FORMAT_EXACT)
        format.bits = 32;
    if (format.group && shape.size % format.group)
        format.group = 8;
    PackedCell cell = {.format = format, .spared = format_spared(format), .keys = keys, .scales = scales};
    size_t bytes = packed_cell_bytes(shape, &cell);
    cell.bytes = trial_upload(trial, trial_host_zeros(trial, bytes), bytes);
    if (format.kind == FORMAT_FITTED) {
        cell.centre = trial_vector(trial, shape.size);
        cell.inverse = trial_input(trial, TYPE_F32, 1, shape.size * shape.size, 2 / sqrtf((float)shape.size)).data;
    }
    return cell;
}

// Keys and values each take the formats in turn, counted from the last.
static PackedLayer layer_fill(Trial *trial, const Setting *c) {
    trial_label(trial, "%d tokens, head size %d, formats from %d", c->length, c->shape.size, c->first_format);
    int count = c->key_cells + c->value_cells;
    const float *scales = trial_scales(trial, 1);
    PackedCell *cells = trial_host_zeros(trial, count * sizeof *cells);
    for (int i = 0; i < count; i++) {
        int number = (c->first_format + (i < c->key_cells || c->latent ? i : i - c->key_cells)) % trial_format_count;
        cells[i] = cell_new(trial, c->shape, trial_formats[trial_format_count - 1 - number], i < c->key_cells, scales);
    }
    PackedLayer layer = {
        c->shape, trial_upload(trial, cells, count * sizeof *cells), c->key_cells, c->value_cells, c->latent, 0};
    Matrix in = trial_input(trial, TYPE_F32, c->length, count * c->shape.size, 1);
    for (int rows = c->length - c->last_rows; layer.length < c->length; rows = 1) {
        layer.length += rows;
        trial->device->ops.packed_append(trial->device, &layer, matrix_rows(in, layer.length - rows, rows));
    }
    return layer;
}

bool packed_read_case(Trial *trial, int number) {
    int all = trial_format_count;
    const Setting cases[] = {{{32, 1, 2, 0, 7}, 6, 1, 7, 3, 3, false, 0, 0},
                             {{32, 3, 32, 0, 75}, 75, 4, 0, all, all, false, 0, 0},
                             {{24, 5, 33, 70, 200}, 131, 3, 0, all, 1, false, 0, 0}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    PackedLayer layer = layer_fill(trial, &c);
    int64_t first = packed_first_held(c.shape, c.length);
    Matrix out = trial_output(trial, TYPE_F32, c.length - first, packed_cell_count(&layer) * c.shape.size);
    trial->device->ops.packed_read(trial->device, out, &layer, first);
    trial_expect(trial, out, 0);
    return true;
}

bool packed_attention_case(Trial *trial, int number) {
    int all = trial_format_count;
    const Setting cases[] = {{{32, 1, 2, 0, 40}, 37, 1, 2, 2, 2, false, 3, 32},
                             {{32, 3, 32, 0, 80}, 75, 0, 0, all, all, false, 2, 20},
                             {{16, 0, 0, 1100, 1300}, 1170, 0, 3, 1, 1, false, 1, 16},
                             {{64, 2, 5, 40, 99}, 99, 2, 1, 1, 8, true, 11, 64},
                             {{24, 4, 9, 6, 9}, 8, 2, 5, 6, 6, false, 5, 6},
                             {{24, 0, 0, 0, 3}, 3, 0, 5, 6, 6, false, 1, 24},
                             {{256, 0, 0, 0, 1}, 1, 0, 6, 5, 5, false, 4, 64}};
    PICK_CASE(cases, number);
    if (trial->type == TYPE_F16 && number > 0) // it differs from f32 only in the output
        return false;
    PackedAttention call = {
        .layer = layer_fill(trial, &c),
        .heads = c.key_cells * c.group,
        .type = trial->type,
        .rope = {.table = trial_input(trial, TYPE_F32, c.length, c.rope_cols, 1), .interleaved = c.latent}};
    int query_size = packed_key_parts(&call.layer) * c.shape.size;
    call.scale = 2 / sqrtf((float)query_size);
    call.queries = trial_input(trial, TYPE_F32, 1, call.heads * query_size, 2);
    call.out = trial_output(trial, trial->type, 1, call.heads * packed_value_parts(&call.layer) * c.shape.size);
    trial->device->ops.packed_attention(trial->device, &call);
    trial_expect(trial, call.out, trial->type == TYPE_BF16 ? 2 * type_epsilon(TYPE_BF16) : F32_BOUND);
    return true;
}
