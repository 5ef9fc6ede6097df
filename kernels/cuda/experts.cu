// Routing, and moving rows to their experts and back.
#include "kernels/cuda/rows.cuh"
#include "kernels/experts.h"

// A thread takes a row, so small blocks spread the few threads over the whole GPU.
static Grid grid_of_routes(const Route &call) {
    return {divide_up(call.logits.rows, WARP), WARP, 0};
}

static __global__ void route_kernel(Matrix logits, int32_t *choices, float *weights, RoutingRule rule) {
    int64_t row = thread_place(1, 1).row;
    if (row < logits.rows)
        route_row({logits, choices, weights, rule}, row);
}

static __global__ void route_backward_kernel(Matrix out, const float *given, const int32_t *places, Matrix logits,
                                             int32_t *choices, RoutingRule rule) {
    int64_t row = thread_place(1, 1).row;
    if (row < logits.rows)
        route_row_backward(out, given, places, {logits, choices, nullptr, rule}, row);
}

static __global__ void gather_kernel(Matrix out, Matrix in, const int32_t *sources) {
    auto [row, col] = thread_place(out.cols, QUAD);
    if (row < out.rows)
        store(out, row, col, load<QUAD>(in, sources[row], col));
}

static __global__ void add_rows_kernel(RowSum call) {
    auto [row, col] = thread_place(call.out.cols, QUAD);
    if (row >= call.out.rows)
        return;
    float *out = (float *)matrix_at(call.out, row, col);
    Floats<QUAD> sum = call.accumulate ? load<QUAD>(out) : Floats<QUAD>{};
    for (int term = 0; term < call.terms; term++) {
        RowTerm found = row_sum_term(call, row, term);
        if (!found.values)
            continue;
        Floats<QUAD> x = load<QUAD>(found.values + col);
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            sum[i] += found.weight * x[i];
    }
    store(out, sum);
}

void gpu_route(Device *device, const Route *call) {
    LAUNCH(gpu_enter(device), route_kernel, grid_of_routes(*call), call->logits, call->choices, call->weights,
           call->rule);
}

void gpu_route_backward(Device *device, Matrix logit_gradients, const float *weight_gradients, const int32_t *places,
                        const Route *call) {
    LAUNCH(gpu_enter(device), route_backward_kernel, grid_of_routes(*call), logit_gradients, weight_gradients, places,
           call->logits, call->choices, call->rule);
}

void gpu_gather(Device *device, Matrix out, Matrix in, const int32_t *sources) {
    Gpu &gpu = gpu_enter(device);
    if (require_quads(gpu, "gather", out, in))
        LAUNCH(gpu, gather_kernel, grid_of_threads(out.rows * out.cols / QUAD), out, in, sources);
}

void gpu_add_rows(Device *device, const RowSum *call) {
    Gpu &gpu = gpu_enter(device);
    if (require_quads(gpu, "add_rows", call->out, call->in))
        LAUNCH(gpu, add_rows_kernel, grid_of_threads(call->out.rows * call->out.cols / QUAD), *call);
}
