// A block sweeps its queries over the keys twice: for the softmax's sums, then for the probabilities. So the scores
// need no memory, and the cost is small beside that of fetching the result.
#include <cfloat>

#include "kernels/cuda/f32_tiles.cuh"

// Calls visit(key, score) for each key of this lane that the row reads. The whole block must call it.
template <typename Visit>
static __device__ __forceinline__ void sweep(const AttentionMatrix &call, Matrix queries, Matrix tile, Visit visit) {
    int first_row = blockIdx.x * TILE_ROWS, tile_row = threadIdx.x / QUERY_LANES, lane = threadIdx.x % QUERY_LANES;
    int row = first_row + tile_row, block_end = matrix_key_end(&call, first_row + TILE_ROWS - 1);
    int own_first = matrix_first_key(&call, row), own_end = row < call.out.rows ? matrix_key_end(&call, row) : 0;
    for (int first = matrix_first_key(&call, first_row); first < block_end; first += TILE_ROWS) {
        load_tile(tile, call.keys, first);
        Floats<OWN_KEYS> scores = score_keys(queries, tile, tile_row, lane);
        UNROLLED
        for (int n = 0; n < OWN_KEYS; n++)
            if (int key = first + lane + n * QUERY_LANES; key >= own_first && key < own_end)
                visit(key, fmaf(scores[n], call.scale, call.bias ? matrix_row_bias(&call, row)[key] : 0));
    }
}

static __global__ void __launch_bounds__(F32_THREADS, 2) attention_matrix_kernel(AttentionMatrix call) {
    int size = call.keys.cols, lane = threadIdx.x % QUERY_LANES;
    int row = blockIdx.x * TILE_ROWS + threadIdx.x / QUERY_LANES, position = call.start + row;
    Matrix queries = {shared_memory<float>(), TYPE_F32, TILE_ROWS, size, size + TILE_PADDING};
    Matrix tile = matrix_rows(queries, TILE_ROWS, TILE_ROWS);
    load_tile(queries, call.queries, blockIdx.x * TILE_ROWS);

    float own_top = -FLT_MAX, own_sum = 0;
    sweep(call, queries, tile, [&](int, float score) {
        float smaller = expf(-fabsf(score - own_top));
        own_sum = score > own_top ? own_sum * smaller + 1 : own_sum + smaller;
        own_top = fmaxf(own_top, score);
    });
    float top = lanes_reduce<QUERY_LANES>(own_top, Max());
    SoftmaxSums sums = {lanes_reduce<QUERY_LANES>(own_sum * expf(own_top - top), Sum()), 0, 0, 0};

    float factor = 1 / sums.weights;
    sweep(call, queries, tile, [&](int key, float score) {
        float weight = expf(score - top);
        matrix_set(call.out, row, key, weight * factor);
        sums.weighted_gaps += weight * (score - top);
        sums.weighted_distances += weight * fabsf((float)(position - key));
        sums.first_weight += key == 0 ? weight : 0;
    });
    sums.weighted_gaps = lanes_reduce<QUERY_LANES>(sums.weighted_gaps, Sum());
    sums.weighted_distances = lanes_reduce<QUERY_LANES>(sums.weighted_distances, Sum());
    sums.first_weight = lanes_reduce<QUERY_LANES>(sums.first_weight, Sum());
    if (row >= call.out.rows)
        return;
    if (lane == 0)
        matrix_store_figures(&call, row, sums);
    for (int key = lane; key < matrix_first_key(&call, row); key += QUERY_LANES)
        matrix_set(call.out, row, key, 0);
    for (int key = matrix_key_end(&call, row) + lane; key < call.out.cols; key += QUERY_LANES)
        matrix_set(call.out, row, key, 0);
}

void gpu_attention_matrix(Device *device, const AttentionMatrix *call) {
    Gpu &gpu = gpu_enter(device);
    size_t tile_bytes = TILE_ROWS * (call->keys.cols + TILE_PADDING) * sizeof(float);
    Grid grid = {divide_up(call->queries.rows, TILE_ROWS), F32_THREADS, 2 * tile_bytes};
    if (require_quads(gpu, "attention_matrix", call->queries, call->keys))
        LAUNCH(gpu, attention_matrix_kernel, grid, *call);
}
