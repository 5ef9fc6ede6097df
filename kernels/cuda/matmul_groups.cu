// The products of many small experts in one launch. Each block takes a square of one group's output, and loads its next
// operands while it multiplies the last.
#include <vector>

#include "kernels/cuda/tile.cuh"
#include "kernels/experts.h"

constexpr int SIDE = 128, WARP_SIDE = 64, DEPTH = 64, THREADS = 4 * WARP;

// From this many values on, one expert's product fills the GPU, and cuBLASLt's kernels repay their launches.
constexpr int64_t LARGE_WEIGHTS = 8 << 20;

// Each warp reads one half of either. The weights' halves are [output, input], or a view's [input, output].
struct Operands {
    TileRow<DEPTH> in[SIDE], weights[2][WARP_SIDE];
};
static_assert(DEPTH == WARP_SIDE && 2 * sizeof(Operands) <= SHARED_BYTES_LIMIT);

// At most SIDE rows of one group.
struct RowBlock {
    int32_t group, first, rows;
};

static __device__ __forceinline__ Matrix from_col(Matrix matrix, int col) {
    return matrix_cols(matrix, col, matrix.cols - col);
}

// `weights` has one group's shape as it lies in memory, and the others follow it.
template <NumberType TYPE, bool IS_VIEW>
static __global__ void __launch_bounds__(THREADS, 2)
    matmul_groups_kernel(Matrix out, Matrix in, Matrix weights, const RowBlock *blocks) {
    Operands *stages = shared_memory<Operands>();
    RowBlock block = blocks[blockIdx.y];
    int left = blockIdx.x * SIDE, warp = threadIdx.x / WARP, warp_row = warp / 2 * WARP_SIDE, inputs = (int)in.cols;
    in.type = weights.type = TYPE;
    in = matrix_rows(in, block.first, block.rows);
    weights = matrix_rows(weights, block.group * weights.rows, weights.rows);
    auto start_loading = [&](int first) {
        Operands &stage = stages[first / DEPTH % 2];
        tile_load_async<THREADS>(stage.in, from_col(in, first), 0);
        UNROLLED
        for (int half = 0; half < 2; half++) {
            int output = left + half * WARP_SIDE;
            tile_load_async<THREADS>(stage.weights[half], from_col(weights, IS_VIEW ? output : first),
                                     IS_VIEW ? first : output);
        }
    };

    Sums<WARP_SIDE, WARP_SIDE> sums = {};
    start_loading(0);
    NOT_UNROLLED
    for (int first = 0; first < inputs; first += DEPTH) {
        wait_for_copies();
        __syncthreads(); // this stage is here, and no warp still reads the other
        if (first + DEPTH < inputs)
            start_loading(first + DEPTH);
        const Operands &stage = stages[first / DEPTH % 2];
        if (warp_row >= block.rows)
            continue;
        if constexpr (IS_VIEW)
            multiply<TYPE>(sums, stage.in + warp_row, stage.weights[warp % 2]);
        else
            multiply_transposed<TYPE>(sums, stage.in + warp_row, stage.weights[warp % 2]);
    }

    out = from_col(matrix_rows(out, block.first, block.rows), left + warp % 2 * WARP_SIDE);
    if (out.type != TYPE_F32) {
        __syncthreads(); // no warp still reads the operands
        sums_store<TYPE>(out, warp_row, sums, stages[warp / 2].weights[warp % 2]);
        return;
    }
    UNROLLED
    for (int i = 0; i < sums.OWN_ROWS; i++) {
        int row = warp_row + sums.row(i);
        UNROLLED
        for (int j = 0; j < sums.OWN_COLS; j += 2)
            if (row < block.rows && sums.col(j) < out.cols)
                store((float *)out.data + row * out.stride + sums.col(j),
                      Floats<2>{{sums.at(i, j), sums.at(i, j + 1)}});
    }
}

Weights gpu_pack_groups(Device *device, const Matrix *host_parts, int part_count, NumberType type, int groups) {
    return weights_cut_rows(gpu_pack(device, host_parts, part_count, type), groups);
}

template <NumberType TYPE>
static void launch_groups(Gpu &gpu, Matrix out, Matrix in, const Weights &weights, int64_t row_blocks) {
    auto matmul_groups = weights.is_view ? matmul_groups_kernel<TYPE, true> : matmul_groups_kernel<TYPE, false>;
    Matrix first = weights.is_view ? matrix_dense(weights.data, TYPE, weights.inputs, weights.outputs)
                                   : matrix_dense(weights.data, TYPE, weights.outputs, weights.inputs);
    Grid grid = {divide_up(out.cols, SIDE), THREADS, 2 * sizeof(Operands), row_blocks};
    LAUNCH(gpu, matmul_groups, grid, out, in, first, (const RowBlock *)gpu.scratch);
}

void gpu_matmul_groups(Device *device, Matrix out, Matrix in, const Weights *weights, const int32_t *host_starts) {
    Gpu &gpu = gpu_enter(device);
    std::vector<RowBlock> blocks;
    for (int32_t group = 0; group < weights->groups; group++)
        for (int32_t first = host_starts[group], end = host_starts[group + 1]; first < end; first += SIDE)
            blocks.push_back({group, first, std::min(SIDE, end - first)});
    if (weights->type == TYPE_F32 || weights->groups == 1 || weights->outputs * weights->inputs >= LARGE_WEIGHTS ||
        blocks.size() > UINT16_MAX)
        return matmul_each_group(device, out, in, weights, host_starts);
    gpu_upload(device, gpu.scratch, blocks.data(), blocks.size() * sizeof(RowBlock));
    (weights->type == TYPE_F16 ? launch_groups<TYPE_F16> : launch_groups<TYPE_BF16>)(gpu, out, in, *weights,
                                                                                     (int64_t)blocks.size());
}
