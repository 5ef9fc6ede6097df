// The ops of a mixture of experts.
#include <glib.h>

#include "kernels/cpu/plain.h"
#include "kernels/experts.h"

static Weights pack_groups(Device *device, const Matrix *parts, int part_count, NumberType type, int groups) {
    return weights_cut_rows(device->ops.pack(device, parts, part_count, type), groups);
}

// It serves the tuned paths too, through their own `matmul`.
static void matmul_groups(Device *device, Matrix out, Matrix in, const Weights *weights, const int32_t *starts) {
    matmul_each_group(device, out, in, weights, starts);
}

static void route([[maybe_unused]] Device *device, const Route *call) {
    for (int64_t row = 0; row < call->logits.rows; row++)
        route_row(*call, row);
}

static void route_backward([[maybe_unused]] Device *device, Matrix logit_gradients, const float *weight_gradients,
                           const int32_t *places, const Route *call) {
    for (int64_t row = 0; row < call->logits.rows; row++)
        route_row_backward(logit_gradients, weight_gradients, places, *call, row);
}

static void gather([[maybe_unused]] Device *device, Matrix out, Matrix in, const int32_t *sources) {
    for (int64_t row = 0; row < out.rows; row++)
        for (int64_t col = 0; col < out.cols; col++)
            matrix_set(out, row, col, matrix_get(in, sources[row], col));
}

static void add_rows([[maybe_unused]] Device *device, const RowSum *call) {
    for (int64_t row = 0; row < call->out.rows; row++)
        for (int64_t col = 0; col < call->out.cols; col++) {
            double sum = call->accumulate ? matrix_get(call->out, row, col) : 0;
            for (int term = 0; term < call->terms; term++) {
                RowTerm found = row_sum_term(*call, row, term);
                sum += found.values ? (double)found.weight * found.values[col] : 0;
            }
            matrix_set(call->out, row, col, sum);
        }
}

void plain_install_experts(Ops *ops) {
    ops->pack_groups = pack_groups;
    ops->matmul_groups = matmul_groups;
    ops->route = route;
    ops->route_backward = route_backward;
    ops->gather = gather;
    ops->add_rows = add_rows;
}
