// Attention in f32, with no tensor cores and no PTX. Eight lanes share a query: they score different keys of a tile,
// then mix different columns of its values. The backward walk over keys swaps the roles.
#include "kernels/cuda/f32_tiles.cuh"
#include "kernels/cuda/walk.cuh"

constexpr int COL_STEP = QUERY_LANES * QUAD, OWN_QUADS = HEAD_SIZE_MAX / COL_STEP;
constexpr int WEIGHT_STRIDE = TILE_ROWS + 1; // odd, to spread the rows over the banks

// Calls visit(quad, col) for each of this lane's quads of a head.
template <typename Visit>
static __device__ __forceinline__ void for_own_quads(Floats<QUAD> (&quads)[OWN_QUADS], int size, Visit visit) {
    UNROLLED
    for (int n = 0; n < OWN_QUADS; n++)
        if (int col = n * COL_STEP + threadIdx.x % QUERY_LANES * QUAD; col < size)
            visit(quads[n], col);
}

// sums = sums * shrink + weights tile
static __device__ __forceinline__ void mix(Floats<QUAD> (&sums)[OWN_QUADS], float shrink, const float *weights,
                                           Matrix tile) {
    for_own_quads(sums, tile.cols, [&](Floats<QUAD> &quad, int col) {
        Floats<QUAD> part = {};
        for (int row = 0; row < TILE_ROWS; row++) {
            Floats<QUAD> value = load<QUAD>(tile, row, col);
            for (int i = 0; i < QUAD; i++)
                part[i] += weights[row] * value[i];
        }
        for (int i = 0; i < QUAD; i++)
            quad[i] = quad[i] * shrink + part[i];
    });
}

static __global__ void __launch_bounds__(F32_THREADS) attention_f32_kernel(Attention call) {
    int size = call.head_size, stride = size + TILE_PADDING;
    int row = threadIdx.x / QUERY_LANES, lane = threadIdx.x % QUERY_LANES;
    float *shared = shared_memory<float>(), *weights = shared + 2 * TILE_ROWS * stride + row * WEIGHT_STRIDE;
    Matrix queries = {shared, TYPE_F32, TILE_ROWS, size, stride};
    Matrix tile = matrix_rows(queries, TILE_ROWS, TILE_ROWS); // keys, then values
    QueryBlock block(call, TILE_ROWS);
    load_tile(queries, block.part(call, call.queries), 0);

    Floats<QUAD> mixed[OWN_QUADS] = {};
    float top = LOWEST_SCORE, sum = 0;
    for (int recent = call.recent > 0; recent >= 0; recent--) {
        Band band(call, block, recent);
        for (int first = 0; first < band.keys.rows; first += TILE_ROWS) {
            load_tile(tile, band.keys, first);
            Floats<OWN_KEYS> scores = score_keys(queries, tile, row, lane);
            float last_top = top;
            UNROLLED
            for (int n = 0; n < OWN_KEYS; n++) {
                int key = first + lane + n * QUERY_LANES;
                bool read = key >= band.first_met(row) && key <= band.last_met(row);
                scores[n] = read ? scores[n] * call.scale : -INFINITY;
                top = fmaxf(top, scores[n]);
            }
            top = lanes_reduce<QUERY_LANES>(top, Max());
            float shrink = expf(last_top - top);
            sum *= shrink;
            UNROLLED
            for (int n = 0; n < OWN_KEYS; n++)
                sum += weights[lane + n * QUERY_LANES] = expf(scores[n] - top);

            load_tile(tile, band.values, first);
            mix(mixed, shrink, weights, tile);
        }
    }

    sum = lanes_reduce<QUERY_LANES>(sum, Sum());
    if (lane == 0)
        block.store_log_sum_exp(call, row, top + logf(sum));
    if (row < block.rows)
        for_own_quads(mixed, size, [&](Floats<QUAD> &quad, int col) {
            for (float &x : quad.values)
                x /= sum;
            store(block.part(call, call.out), row, col, quad);
        });
}

// The own side is read through the cache: four tiles of the largest heads would not fit in shared memory.
template <bool OF_KEYS>
static __global__ void __launch_bounds__(F32_THREADS)
    walk_f32_kernel(Attention call, AttentionGradients gradients, bool recent) {
    int size = call.head_size, stride = size + TILE_PADDING, rows = call.queries.rows;
    int tile_row = threadIdx.x / QUERY_LANES, lane = threadIdx.x % QUERY_LANES;
    float *shared = shared_memory<float>(), *weights = shared + 2 * TILE_ROWS * stride + tile_row * WEIGHT_STRIDE;
    float *slopes = weights + TILE_ROWS * WEIGHT_STRIDE;
    Matrix scored = {shared, TYPE_F32, TILE_ROWS, size, stride}, mixed = matrix_rows(scored, TILE_ROWS, TILE_ROWS);
    Walk<OF_KEYS> walk(call, gradients, recent, TILE_ROWS);
    int row = walk.first_row + tile_row;

    Floats<QUAD> of_scored[OWN_QUADS] = {}, of_values[OWN_QUADS] = {};
    walk.for_other_heads([&](Side other, Matrix notes) {
        for (int first = walk.first_other; first < walk.other_end; first += TILE_ROWS) {
            load_tile(scored, other.scored, first);
            load_tile(mixed, other.mixed, first);
            Floats<OWN_KEYS> scores = score_keys(walk.own().scored, scored, min(row, rows - 1), lane);
            Floats<OWN_KEYS> of_weights = score_keys(walk.own().mixed, mixed, min(row, rows - 1), lane);
            UNROLLED
            for (int n = 0; n < OWN_KEYS; n++) {
                int slot = lane + n * QUERY_LANES, other_row = first + slot, query = OF_KEYS ? other_row : row;
                bool meet = query < rows && other_row >= walk.first_met(row) && other_row <= walk.last_met(row);
                Note note = meet ? note_load(matrix_at(notes, query, 0)) : Note{};
                weights[slot] = meet ? expf(scores[n] * call.scale - note.log_sum_exp) : 0;
                slopes[slot] = weights[slot] * (of_weights[n] - note.mean);
            }
            __syncwarp();
            mix(of_scored, 1, slopes, scored);
            if constexpr (OF_KEYS)
                mix(of_values, 1, weights, mixed);
        }
    });
    for_own_quads(of_scored, size, [&](Floats<QUAD> sum, int col) { walk.finish(false, row, col, sum); });
    if constexpr (OF_KEYS)
        for_own_quads(of_values, size, [&](Floats<QUAD> sum, int col) { walk.finish(true, row, col, sum); });
}

// Two tiles of heads, and some of weights.
static size_t tile_bytes(const Attention &call, int weight_tiles) {
    return TILE_ROWS * (2 * (call.head_size + TILE_PADDING) + weight_tiles * WEIGHT_STRIDE) * sizeof(float);
}

void gpu_attention_f32(Gpu &gpu, const Attention &call) {
    LAUNCH(gpu, attention_f32_kernel, QueryBlock::grid(call, TILE_ROWS, F32_THREADS, tile_bytes(call, 1)), call);
}

void gpu_attention_backward_f32(Gpu &gpu, const Attention &call, const AttentionGradients &gradients) {
    size_t bytes = tile_bytes(call, 2);
    for (bool recent : {false, true})
        LAUNCH(gpu, walk_f32_kernel<true>, Walk<true>::grid(call, TILE_ROWS, F32_THREADS, bytes), call, gradients,
               recent);
    LAUNCH(gpu, walk_f32_kernel<false>, Walk<false>::grid(call, TILE_ROWS, F32_THREADS, bytes), call, gradients, false);
}
