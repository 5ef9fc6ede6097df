// The tables of fitted formats on a device, and the way through them that cache/fitted.h describes.
#pragma once

#include "cache/cells.h"
#include "cache/fitted.h"
#include "kernels/arena.h"
#include "kernels/linear.h"

typedef struct {
    Linear forward, inverse; // in f32, with the centre as their biases
} DeviceTable;

DeviceTable table_upload(Arena *arena, FittedTable table);

// For the quantize op, on so many heads. NULL if the format leaves queries as they are.
const Format *query_formats_upload(Arena *arena, Format format, int heads);

// For some rows of one side of a layer.
typedef struct {
    Device *device;
    const ModelConfig *config;
    int layer;
    Side side;
    const Format *formats;     // host [cell]
    const DeviceTable *tables; // host [cell]
    Matrix rope_table;
    const int32_t *positions; // [rows]
    Matrix one_head;          // f32 scratch [rows or more, head_size]
} Transform;

// `in` is f32 [rows, side_width], and apart from `out`. Heads in other formats are copied.
void transform_apply(Transform transform, Matrix out, Matrix in);
void transform_undo(Transform transform, Matrix out, Matrix in);
