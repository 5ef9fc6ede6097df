#include <glib.h>

#include "kernels/cpu/plain.h"

void plain_quantize(G_GNUC_UNUSED Device *device, const Quantize *call) {
    int size = call->head_size, heads = (int)call->in.cols / size;
    for (int64_t row = 0; row < call->in.rows; row++)
        for (int head = 0; head < heads; head++) {
            const float *x = matrix_at(call->in, row, head * size);
            float stored[HEAD_SIZE_MAX];
            memcpy(stored, x, size * sizeof *x);
            format_round_trip(stored, size, call->formats[head], call->scales, call->start + row);
            for (int i = 0; i < size; i++)
                matrix_set(call->out, row, head * size + i, call->difference ? stored[i] - x[i] : stored[i]);
        }
}
