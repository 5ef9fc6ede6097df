// The ops that make codes and read them exactly.
#include "kernels/cpu/packed_rows.h"
#include "kernels/cpu/tuned/path.h"
#include "kernels/cpu/tuned/trellis_lanes.h"

static void round_trip(float *x, int tokens, Format format, int64_t position, const Quantize *call) {
    int size = call->head_size, done = 0;
    bool is_trellis = format.kind == FORMAT_FITTED && !format.rotated && !format.group;
    while (is_trellis && done + LANES <= tokens && trellis_round_trip(x + done * size, size, format, position + done))
        done += LANES;
    format_round_trip(x + done * size, tokens - done, size, format, call->scales, position + done, call->keys);
}

static void quantize([[maybe_unused]] Device *device, const Quantize *call) {
    int size = call->head_size, heads = (int)call->in.cols / size;
    int64_t groups = token_group_count(call->start, call->in.rows);
    PARALLEL_ROWS(call->in)
    for (int64_t item = 0; item < groups * heads; item++) {
        TokenGroup group = token_group(call->start, call->in.rows, item / heads);
        int head = (int)(item % heads);
        float stored[TOKEN_GROUP * HEAD_SIZE_MAX];
        for (int row = 0; row < group.count; row++)
            memcpy(stored + row * size, matrix_at(call->in, group.first + row, head * size), size * sizeof *stored);
        if (call->waited)
            format_wait(stored, group.count * size, call->formats[head]);
        round_trip(stored, group.count, call->formats[head], call->start + group.first, call);
        for (int row = 0; row < group.count; row++) {
            const float *x = matrix_at(call->in, group.first + row, head * size);
            for (int i = 0; call->difference && i < size; i++)
                stored[row * size + i] -= x[i];
            row_from_floats(matrix_at(call->out, group.first + row, head * size), call->out.type, stored + row * size,
                            size);
        }
    }
}

// Even one token's codes are worth sharing out.
static void packed_append([[maybe_unused]] Device *device, const PackedLayer *layer, Matrix in) {
    append_rows(layer, in, in.rows * in.cols > PARALLEL_VALUES / 64);
}

static void packed_read([[maybe_unused]] Device *device, Matrix out, const PackedLayer *layer, int64_t first) {
    read_rows(out, layer, first, out.rows * out.cols > PARALLEL_VALUES / 8);
}

void OF_PATH(install_codes)(Ops *ops) {
    ops->quantize = quantize;
    ops->packed_append = packed_append;
    ops->packed_read = packed_read;
}
