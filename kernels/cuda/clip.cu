#include "kernels/math/clip.h"

#include "kernels/cuda/rows.cuh"

static __global__ void clip_kernel(Matrix out, Matrix in, float limit, bool backward) {
    auto [row, col] = thread_place(in.cols, QUAD);
    if (row >= in.rows)
        return;
    Floats<QUAD> x = load<QUAD>(in, row, col), given = backward ? load<QUAD>(out, row, col) : x;
    UNROLLED
    for (int i = 0; i < QUAD; i++)
        x[i] = backward ? clip_gradient(given[i], x[i], limit) : clip_value(x[i], limit);
    store(out, row, col, x);
}

void gpu_clip(Device *device, Matrix out, Matrix in, float limit, bool backward) {
    Gpu &gpu = gpu_enter(device);
    if (require_quads(gpu, "clip", out, in))
        LAUNCH(gpu, clip_kernel, grid_of_threads(in.rows * in.cols / QUAD), out, in, limit, backward);
}
