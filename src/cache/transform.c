#include "cache/transform.h"

#include "model/turn.h"

DeviceTable table_upload(Arena *arena, FittedTable table) {
    int size = (int)table.forward.cols;
    float shift[HEAD_SIZE_MAX];
    for (int row = 0; row < size; row++) {
        double sum = 0;
        for (int col = 0; col < size; col++)
            sum -= (double)matrix_get(table.forward, row, col) * table.centre[col];
        shift[row] = (float)sum;
    }
    return (DeviceTable){{.weights = arena_pack(arena, &table.forward, 1, TYPE_F32),
                          .bias = arena_upload(arena, shift, size * sizeof(float))},
                         {.weights = arena_pack(arena, &table.inverse, 1, TYPE_F32),
                          .bias = arena_upload(arena, table.centre, size * sizeof(float))}};
}

const Format *query_formats_upload(Arena *arena, Format format, int heads) {
    if (format.kind == FORMAT_EXACT)
        return NULL;
    g_autofree Format *formats = g_new(Format, heads);
    for (int head = 0; head < heads; head++)
        formats[head] = format;
    return arena_upload(arena, formats, heads * sizeof *formats);
}

static Matrix head_of(Transform transform, Matrix rows, int head) {
    return matrix_cols(rows, head * transform.config->head_size, transform.config->head_size);
}

static int cell_of(Transform transform, int head) {
    return cell_number(transform.config, (Cell){transform.layer, transform.side, head});
}

static Rope rope_for(Transform transform, Turn turn) {
    return rope_of(transform.config, transform.layer, transform.rope_table, transform.positions, turn);
}

void transform_apply(Transform transform, Matrix out, Matrix in) {
    Device *device = transform.device;
    Matrix unturned = matrix_rows(transform.one_head, 0, in.rows);
    Rope back = rope_for(transform, TURN_VALUE_BACK);
    for (int head = 0; head < side_heads(transform.config, transform.side); head++) {
        int cell = cell_of(transform, head);
        Matrix from = head_of(transform, in, head), to = head_of(transform, out, head);
        bool turned = format_is_before_rope(transform.formats[cell], transform.side == SIDE_KEYS);
        if (turned)
            device->ops.rope(device, unturned, from, &back);
        if (transform.formats[cell].kind == FORMAT_FITTED)
            linear_apply(device, to, turned ? unturned : from, &transform.tables[cell].forward, false);
        else
            device->ops.convert(device, to, from);
    }
}

void transform_undo(Transform transform, Matrix out, Matrix in) {
    Device *device = transform.device;
    Matrix restored = matrix_rows(transform.one_head, 0, in.rows);
    Rope forward = rope_for(transform, TURN_FORWARD);
    for (int head = 0; head < side_heads(transform.config, transform.side); head++) {
        int cell = cell_of(transform, head);
        Matrix from = head_of(transform, in, head), to = head_of(transform, out, head);
        bool fitted = transform.formats[cell].kind == FORMAT_FITTED;
        if (fitted)
            linear_apply(device, restored, from, &transform.tables[cell].inverse, false);
        if (format_is_before_rope(transform.formats[cell], transform.side == SIDE_KEYS))
            device->ops.rope(device, to, restored, &forward);
        else
            device->ops.convert(device, to, fitted ? restored : from);
    }
}
