// The gated delta rule's ops, and the row-wise kernels around its walks.
#include "kernels/cuda/delta.cuh"

// What a warp knows of one row and value head.
struct Gated {
    Floats<QUAD> normed, gate, weight;
    float norm_factor;
};

static __device__ __forceinline__ Gated load_gated(Matrix reads, const DeltaInput &in, int64_t row, int head) {
    int size = in.rule.value_size;
    Gated gated = {load_vector(floats_at(reads, row, head * size), size),
                   load_vector(floats_at(in, row, delta_cols(&in.rule, head).gates), size),
                   load_vector(in.rule.norm_weight, size), 0};
    gated.norm_factor = 1 / sqrtf(vector_dot(gated.normed, gated.normed) / size + in.rule.norm_epsilon);
    UNROLLED
    for (int i = 0; i < QUAD; i++)
        gated.normed[i] *= gated.norm_factor;
    return gated;
}

static __global__ void gate_kernel(Matrix out, Matrix reads, DeltaInput in) {
    auto [row, head] = thread_place(in.rule.value_heads, 1, WARP);
    if (row >= in.rows)
        return;
    Gated gated = load_gated(reads, in, row, head);
    UNROLLED
    for (int i = 0; i < QUAD; i++)
        gated.normed[i] *= gated.weight[i] * activation_apply(ACTIVATION_SILU, gated.gate[i]);
    if (lane_col() < in.rule.value_size)
        store(out, row, head * in.rule.value_size + lane_col(), gated.normed);
}

static __global__ void gate_backward_kernel(Matrix in_gradient, Parts of_reads, Matrix out_gradient, Matrix reads,
                                            DeltaInput in) {
    auto [row, head] = thread_place(in.rule.value_heads, 1, WARP);
    if (row >= in.rows)
        return;
    int size = in.rule.value_size, col = head * size;
    Floats<QUAD> given = load_vector(floats_at(out_gradient, row, col), size), of_gate, of_read;
    Gated gated = load_gated(reads, in, row, head);
    UNROLLED
    for (int i = 0; i < QUAD; i++) {
        of_gate[i] = given[i] * gated.weight[i] * gated.normed[i] * activation_slope(ACTIVATION_SILU, gated.gate[i]);
        of_read[i] = given[i] * gated.weight[i] * activation_apply(ACTIVATION_SILU, gated.gate[i]);
    }
    float along = vector_dot(of_read, gated.normed) / size;
    UNROLLED
    for (int i = 0; i < QUAD; i++)
        of_read[i] = (of_read[i] - gated.normed[i] * along) * gated.norm_factor;
    store_vector(floats_at(in_gradient, row, delta_cols(&in.rule, head).gates), size, of_gate);
    store_vector<BackwardPrecision>(parts_cols(of_reads, col, size), row, of_read);
}

// Sums the gradients of a query and a key over the value heads that they serve, and gives the strengths'. A row's
// difference is its log-decay's gradient less the next row's.
static __global__ void gather_kernel(Matrix in_gradient, DeltaWork work, DeltaInput in) {
    int size = in.rule.key_size, value_size = in.rule.value_size, group = in.rule.value_heads / in.rule.key_heads;
    Place place = thread_place(in.rule.value_heads, group, WARP);
    int64_t row = place.row;
    if (row >= in.rows)
        return;
    DeltaCols cols = delta_cols(&in.rule, place.col);
    auto load_parts = [&](Parts parts, int first, int count) {
        return load_vector<BackwardPrecision>(parts_cols(parts, first, count), row);
    };
    Floats<QUAD> query = load_parts(work.mixed, cols.queries, size), query_sum = {};
    Floats<QUAD> key = load_parts(work.mixed, cols.keys, size), key_sum = {};
    float query_dot_key = vector_dot(query, key);
    for (int member = 0; member < group; member++) {
        int head = place.col + member;
        Floats<QUAD> of_query = load_vector(floats_at(work.of_queries, row, head * size), size);
        Floats<QUAD> of_reading = load_vector(floats_at(work.of_reading_keys, row, head * size), size);
        Floats<QUAD> of_writing = load_vector(floats_at(work.of_writing_keys, row, head * size), size);
        float own = vector_dot(load_parts(work.of_reads, head * value_size, value_size),
                               load_parts(work.writes, head * value_size, value_size));
        UNROLLED
        for (int i = 0; i < QUAD; i++) {
            query_sum[i] += of_query[i] + own * key[i];
            key_sum[i] += of_reading[i] + of_writing[i] + own * query[i];
        }
        float taken = vector_dot(query, of_query) + vector_dot(key, of_reading), given = vector_dot(key, of_writing);
        if (lane_col() == 0) {
            *floats_at(in_gradient, row, cols.strengths + member) =
                delta_strength_gradient(*floats_at(in, row, cols.strengths + member), given + own * query_dot_key);
            *floats_at(work.differences, row, head) = taken - given;
        }
    }
    store_vector(floats_at(work.of_mixed, row, cols.queries), size, query_sum);
    store_vector(floats_at(work.of_mixed, row, cols.keys), size, key_sum);
}

// A block takes one segment of one head. Head 0 also clears the padding.
static __global__ void steps_backward_kernel(Matrix in_gradient, Matrix all_differences, Matrix anchors,
                                             DeltaInput in) {
    float *differences = shared_memory<float>();
    int head = blockIdx.y, terms = warps_of_head(in.rule);
    int64_t row = (int64_t)blockIdx.x * SEGMENT + threadIdx.x;
    differences[threadIdx.x] = row < in.rows ? *floats_at(all_differences, row, head) : 0;
    __syncthreads();
    if (row >= in.rows)
        return;
    float sum = 0;
    for (int term = 0; blockIdx.x < anchors.rows && term < terms; term++)
        sum += *floats_at(anchors, blockIdx.x, head * terms + term);
    for (int later = SEGMENT - 1; later >= (int)threadIdx.x; later--)
        sum += differences[later];
    DeltaCols cols = delta_cols(&in.rule, head);
    *floats_at(in_gradient, row, cols.steps) =
        delta_step_gradient(&in.rule, head, *floats_at(in, row, cols.steps), sum);
    for (int col = cols.padding; head == 0 && col < in_gradient.cols; col++)
        *floats_at(in_gradient, row, col) = 0;
}

// `memory` is NULL if only the size is wanted.
template <typename P> static DeltaWork lay_out(void *memory, const DeltaRule &rule, int64_t rows, bool backward) {
    DeltaWork work = {};
    Matrix &all = work;
    all = matrix_dense(memory, TYPE_F32, 1, 0);
    auto take = [&](int64_t count, int64_t cols, NumberType type = TYPE_F32, int copies = 1) {
        Matrix matrix = matrix_dense(memory ? matrix_at(all, 0, all.cols) : nullptr, type, count, cols);
        all.stride = all.cols += round_up(copies * matrix_bytes(matrix), 256) / sizeof(float);
        return matrix;
    };
    auto take_parts = [&](int64_t cols) { return Parts{take(rows, cols, P::TYPE, P::PARTS)}; };
    int heads = rule.value_heads, values = heads * rule.value_size, channels = delta_channels(&rule);
    work.mixed = take_parts(channels);
    work.decays = take(divide_up(rows, CHUNK_ROWS), heads * sizeof(ChunkDecays) / sizeof(float));
    work.squares = {take_parts(heads * CHUNK_ROWS), take_parts(heads * CHUNK_ROWS)};
    work.reads = take(rows, backward ? channels : values);
    if (!backward)
        return work;
    work.of_mixed = work.reads;
    if (memory)
        work.reads = matrix_cols(work.of_mixed, channels - values, values);
    work.writes = take_parts(values);
    work.of_reads = take_parts(values);
    work.of_squares = {take_parts(heads * CHUNK_ROWS), take_parts(heads * CHUNK_ROWS)};
    for (Matrix *gradient : {&work.of_queries, &work.of_reading_keys, &work.of_writing_keys})
        *gradient = take(rows, heads * rule.key_size);
    work.differences = take(rows, heads);
    int64_t edges = std::max<int64_t>(rows - 1, 0) / SEGMENT;
    work.checkpoints = take(edges, delta_tail_offset(&rule));
    work.anchors = take(edges, heads * warps_of_head(rule));
    return work;
}

size_t gpu_delta_work_bytes(Device *, const DeltaRule *rule, int64_t rows, bool backward) {
    return matrix_bytes(backward ? lay_out<BackwardPrecision>(nullptr, *rule, rows, true)
                                 : lay_out<FullPrecision>(nullptr, *rule, rows, false));
}

static Grid grid_of_vectors(const DeltaInput &in, int heads) {
    return grid_of_threads(in.rows * heads * WARP);
}

void gpu_delta(Device *device, const Delta *call) {
    Gpu &gpu = gpu_enter(device);
    if (!require_quads(gpu, "delta", call->out, call->in))
        return;
    DeltaInput in = {call->in, *call->rule, call->start};
    DeltaWork work;
    NumberType type = call->out.type;
    with_precision(type,
                   [&](auto precision) { work = lay_out<decltype(precision)>(call->work, in.rule, in.rows, false); });
    delta_mix(gpu, work, in, call->state, type);
    delta_squares(gpu, work, in, type);
    delta_walk(gpu, work, in, call->state, type);
    LAUNCH(gpu, gate_kernel, grid_of_vectors(in, in.rule.value_heads), call->out, work.reads, in);
}

void gpu_delta_backward(Device *device, Matrix in_gradient, Matrix out_gradient, const Delta *call) {
    Gpu &gpu = gpu_enter(device);
    if (!require_quads(gpu, "delta_backward", in_gradient, out_gradient, call->in))
        return;
    DeltaInput in = {call->in, *call->rule, 0};
    DeltaWork work = lay_out<BackwardPrecision>(call->work, in.rule, in.rows, true);
    delta_mix_again(gpu, work, in);
    delta_squares_again(gpu, work, in);
    delta_walk_again(gpu, work, in);
    LAUNCH(gpu, gate_backward_kernel, grid_of_vectors(in, in.rule.value_heads), in_gradient, work.of_reads,
           out_gradient, work.reads, in);
    delta_walk_of_values(gpu, work, in);
    delta_squares_backward(gpu, work, in);
    delta_walk_of_keys(gpu, work, in);
    LAUNCH(gpu, gather_kernel, grid_of_vectors(in, in.rule.key_heads), in_gradient, work, in);
    Grid segments = {divide_up(in.rows, SEGMENT), SEGMENT, SEGMENT * sizeof(float), in.rule.value_heads};
    LAUNCH(gpu, steps_backward_kernel, segments, in_gradient, work.differences, work.anchors, in);
    delta_mix_backward(gpu, in_gradient, work.of_mixed, in);
}
