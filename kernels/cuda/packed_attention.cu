// Attention over a packed layer, as math/packed_attention.h describes it, in f32. A warp takes one stretch for some
// heads of a KV head. Each lane decodes one token of a block, and scores it; then each lane mixes some channels.
#include "kernels/cuda/packed.cuh"

constexpr int QUERIES = 8, STRETCH_SLOTS_MIN = 2 * BLOCK_TOKENS, STRETCHES_MAX = 256;

// A warp for each head and part of its key.
static __global__ void enter_kernel(PackedAttention call, Stretches work) {
    int size = call.layer.shape.size, head = blockIdx.x, part = blockIdx.y, lane = threadIdx.x;
    const PackedCell *cell = &call.layer.cells[head / (call.heads / call.layer.key_cells) + part];
    const float *query = (const float *)call.queries.data + head * work.query_size + part * size;
    float *x = tile_vector(size, 0);
    bool folds = cell->inverse && !cell_is_before_rope(cell);
    for (int i = lane; i < size; i += WARP) {
        float sum = folds ? 0 : query[i];
        for (int row = 0; folds && row < size; row++)
            sum += query[row] * cell->inverse[row * size + i];
        stretches_query(&work, false, head)[part * size + i] = x[i] = sum * call.scale * (float)M_LOG2E;
    }
    __syncwarp();
    if (lane == 0)
        format_enter_query(x, size, cell->format);
    __syncwarp();
    for (int i = lane; i < size; i += WARP)
        stretches_query(&work, true, head)[part * size + i] = x[i];
}

static __device__ __forceinline__ float restored_value(const PackedCell *cell, const float *x, int size, int row) {
    float sum = cell->centre[row];
    for (int i = 0; i < size; i++)
        sum += cell->inverse[row * size + i] * x[i];
    return sum;
}

static __device__ __forceinline__ void restore_key(float *key, const float *x, const PackedCell *cell, int size,
                                                   Rope rope, int64_t position) {
    for (int row = 0; row < size; row++)
        key[row] = restored_value(cell, x, size, row);
    const float *cosines = (const float *)matrix_at(rope.table, position, 0);
    for (int i = 0, pairs = (int)rope.table.cols / 2; i < pairs; i++) {
        RopePair pair = rope_pair(i, pairs, size, rope.interleaved);
        float left = key[pair.left], right = key[pair.right];
        key[pair.left] = left * cosines[i] - right * cosines[pairs + i];
        key[pair.right] = right * cosines[i] + left * cosines[pairs + i];
    }
}

static __global__ void stretch_kernel(PackedAttention call, Stretches work) {
    const PackedLayer *layer = &call.layer;
    int size = layer->shape.size, lane = threadIdx.x, kv_head = blockIdx.y, group = call.heads / layer->key_cells;
    int first_head = kv_head * group + blockIdx.z * QUERIES, heads = (int)lesser(QUERIES, group - blockIdx.z * QUERIES);
    int key_parts = packed_key_parts(layer), parts = key_parts + packed_value_parts(layer);
    SlotStretch stretch = stretch_at(&work, layer, blockIdx.x);
    PositionSpan span = strip_span(layer->shape, stretch.kind, layer->length);
    float *x = tile_vector(size, lane), *restored = tile_vector(size, WARP + lane);
    // Each is [QUERIES][WARP]; the last three have a query's number in all of its lanes.
    float *scores = tile_vector(size, 2 * WARP), *maxima = scores + QUERIES * WARP, *sums = maxima + QUERIES * WARP,
          *rescales = sums + QUERIES * WARP;
    for (int own = lane; own < heads * WARP; own += WARP) {
        maxima[own] = -1e30f;
        sums[own] = 0;
    }
    for (int64_t done = 0; done < stretch.count; done += WARP) {
        for (int own = lane; own < heads * WARP; own += WARP)
            scores[own] = 0;
        for (int part = 0; part < parts; part++) {
            const PackedCell *cell =
                &layer->cells[part < key_parts ? kv_head + part : packed_value_cell(layer, kv_head, part - key_parts)];
            PackedStrip strip = strip_of(layer->shape, cell, stretch.kind);
            int64_t position = strip_position(&strip, stretch.first + done + lane, span.end);
            bool is_held = done + lane < stretch.count && position >= span.first;
            if (is_held)
                strip_read(x, &strip, position);
            for (int i = 0; !is_held && i < size; i++)
                x[i] = 0;
            if (part < key_parts && is_held) {
                if (cell_is_before_rope(cell))
                    restore_key(restored, x, cell, size, call.rope, position);
                const float *key = cell_is_before_rope(cell) ? restored : x;
                for (int head = 0; head < heads; head++) {
                    const float *query = stretches_query(&work, stretch.kind == STRIP_CODED, first_head + head);
                    float sum = 0;
                    for (int i = 0; i < size; i++)
                        sum += query[part * size + i] * key[i];
                    scores[head * WARP + lane] += sum;
                }
            }
            for (int own = lane; part == key_parts - 1 && own < heads * WARP; own += WARP) {
                float score = is_held ? scores[own] : -INFINITY;
                float max = fmaxf(maxima[own], lanes_reduce<WARP>(score, Max()));
                scores[own] = exp2f(score - max);
                rescales[own] = exp2f(maxima[own] - max);
                sums[own] = sums[own] * rescales[own] + lanes_reduce<WARP>(scores[own], Sum());
                maxima[own] = max;
            }
            __syncwarp();
            for (int head = 0; part >= key_parts && head < heads; head++) {
                float *mixed = stretches_partial(&work, first_head + head, blockIdx.x) + PARTIAL_VALUES +
                               (part - key_parts) * size;
                for (int i = lane; i < size; i += WARP) {
                    float sum = done ? mixed[i] * rescales[head * WARP + lane] : 0;
                    for (int token = 0; token < WARP; token++)
                        sum += scores[head * WARP + token] * tile_vector(size, token)[i];
                    mixed[i] = sum;
                }
            }
            __syncwarp();
        }
    }
    if (lane < heads) {
        float *partial = stretches_partial(&work, first_head + lane, blockIdx.x);
        partial[PARTIAL_MAX] = maxima[lane * WARP + lane];
        partial[PARTIAL_SUM] = sums[lane * WARP + lane];
    }
}

// A warp for each head and part of its value.
static __global__ void leave_kernel(PackedAttention call, Stretches work) {
    const PackedLayer *layer = &call.layer;
    int size = layer->shape.size, head = blockIdx.x, part = blockIdx.y, lane = threadIdx.x;
    const PackedCell *cell = &layer->cells[packed_value_cell(layer, head / (call.heads / layer->key_cells), part)];
    float *spared = tile_vector(size, 0), *coded = tile_vector(size, 1);
    stretches_merge(spared, coded, &work, layer, head, part, lane, WARP);
    __syncwarp();
    if (lane == 0)
        format_leave(coded, size, cell->format);
    __syncwarp();
    for (int i = lane; i < size; i += WARP)
        spared[i] += coded[i];
    __syncwarp();
    for (int i = lane; i < size; i += WARP)
        matrix_set(call.out, 0, (head * packed_value_parts(layer) + part) * size + i,
                   cell->inverse ? restored_value(cell, spared, size, i) : spared[i]);
}

void gpu_packed_attention(Device *device, const PackedAttention *call) {
    Gpu &gpu = gpu_enter(device);
    const PackedLayer *layer = &call->layer;
    Stretches work = stretches_of(layer, call->heads, STRETCH_SLOTS_MIN);
    while (work.slots < layer->length &&
           (work.count > STRETCHES_MAX || stretches_bytes(&work, work.count) > STAGE_BYTES))
        work = stretches_of(layer, call->heads, 2 * work.slots);
    if (!gpu_require(gpu, stretches_bytes(&work, work.count) <= STAGE_BYTES, "packed_attention", "too many heads"))
        return;
    stretches_place(&work, gpu.scratch);
    size_t tile = tile_bytes(layer->shape.size);
    Grid of_stretches = {work.count, WARP, 2 * tile + 4 * QUERIES * WARP * sizeof(float), layer->key_cells,
                         divide_up(call->heads / layer->key_cells, QUERIES)};
    LAUNCH(gpu, enter_kernel, (Grid{call->heads, WARP, tile, packed_key_parts(layer)}), *call, work);
    LAUNCH(gpu, stretch_kernel, of_stretches, *call, work);
    LAUNCH(gpu, leave_kernel, (Grid{call->heads, WARP, tile, packed_value_parts(layer)}), *call, work);
}
