#include <glib.h>

#include "kernels/cpu/plain.h"

void plain_quantize([[maybe_unused]] Device *device, const Quantize *call) {
    int size = call->head_size, heads = (int)call->in.cols / size;
    for (int64_t index = 0; index < token_group_count(call->start, call->in.rows); index++)
        for (int head = 0; head < heads; head++) {
            TokenGroup group = token_group(call->start, call->in.rows, index);
            Matrix in = matrix_cols(matrix_rows(call->in, group.first, group.count), head * size, size);
            float stored[TOKEN_GROUP * HEAD_SIZE_MAX] = {0};
            for (int i = 0; i < group.count * size; i++)
                stored[i] = matrix_get(in, i / size, i % size);
            if (call->waited)
                format_wait(stored, group.count * size, call->formats[head]);
            format_round_trip(stored, group.count, size, call->formats[head], call->scales, call->start + group.first,
                              call->keys);
            for (int i = 0; i < group.count * size; i++)
                matrix_set(call->out, group.first + i / size, head * size + i % size,
                           call->difference ? stored[i] - matrix_get(in, i / size, i % size) : stored[i]);
        }
}
