// Routing, and moving rows to their experts and back.
#include "kernels/experts.h"

#include "kernels/cpu/tuned/path.h"

static void route([[maybe_unused]] Device *device, const Route *call) {
#pragma omp parallel for if (call->logits.rows * call->rule.experts * call->rule.chosen > PARALLEL_VALUES)
    for (int64_t row = 0; row < call->logits.rows; row++)
        route_row(*call, row);
}

static void route_backward([[maybe_unused]] Device *device, Matrix logit_gradients, const float *weight_gradients,
                           const int32_t *places, const Route *call) {
    PARALLEL_ROWS(logit_gradients)
    for (int64_t row = 0; row < logit_gradients.rows; row++)
        route_row_backward(logit_gradients, weight_gradients, places, *call, row);
}

static void gather([[maybe_unused]] Device *device, Matrix out, Matrix in, const int32_t *sources) {
    PARALLEL_ROWS(out)
    for (int64_t row = 0; row < out.rows; row++)
        row_convert(matrix_at(out, row, 0), out.type, matrix_at(in, sources[row], 0), in.type, out.cols);
}

static void add_rows([[maybe_unused]] Device *device, const RowSum *call) {
    int64_t cols = call->out.cols;
    PARALLEL_ROWS(call->out)
    for (int64_t row = 0; row < call->out.rows; row++) {
        float *restrict sum = matrix_at(call->out, row, 0);
        if (!call->accumulate)
            memset(sum, 0, cols * sizeof *sum);
        for (int term = 0; term < call->terms; term++) {
            RowTerm found = row_sum_term(*call, row, term);
            if (found.values)
                for (int64_t col = 0; col < cols; col++)
                    sum[col] += found.weight * found.values[col];
        }
    }
}

void OF_PATH(install_experts)(Ops *ops) {
    ops->pack_groups = OF_PATH(pack_groups);
    ops->route = route;
    ops->route_backward = route_backward;
    ops->gather = gather;
    ops->add_rows = add_rows;
}
