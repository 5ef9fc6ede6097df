// The gated delta rule's ops, and the row-wise kernels around its scans.
#include "kernels/cuda/delta.cuh"

static __global__ void scalars_kernel(Matrix scalars, Matrix queries, Matrix keys, DeltaInput in) {
    int group = in.rule.value_heads / in.rule.key_heads;
    with_head_dot(queries, keys, in.rule.key_size, [&](Place place, float query_dot_key) {
        const float *row = floats_at(in, place.row, 0);
        for (int first = (int)place.col / in.rule.key_size * group, head = first; head < first + group; head++) {
            DeltaCols cols = delta_cols(&in.rule, head);
            // In double, because a bias in the last bit of a decay near 1 would grow with every row.
            float decay = exp((double)delta_log_decay(&in.rule, head, row[cols.steps]));
            float strength = activation_apply(ACTIVATION_SIGMOID, row[cols.strengths]);
            scalars_at(scalars, place.row, head) = {decay, strength, query_dot_key, 0};
        }
    });
}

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

// Turns the reads into their gradient. `backward_sum` gets that gradient's dot product with the write.
static __global__ void gate_backward_kernel(Matrix in_gradient, Matrix reads, Matrix scalars, Matrix out_gradient,
                                            Matrix writes, DeltaInput in) {
    auto [row, head] = thread_place(in.rule.value_heads, 1, WARP);
    if (row >= in.rows)
        return;
    int size = in.rule.value_size, col = head * size;
    Floats<QUAD> given = load_vector(floats_at(out_gradient, row, col), size), of_gate, of_read;
    Floats<QUAD> write = load_vector(floats_at(writes, row, col), size);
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
    store_vector(floats_at(reads, row, col), size, of_read);
    float own = vector_dot(of_read, write);
    if (lane_col() == 0)
        scalars_at(scalars, row, head).backward_sum = own;
}

// Turns a query and a key into their gradients, summed over the value heads that they serve, and gives the strengths'.
// `backward_sum` becomes the log-decay's gradient less the next row's: what the row takes from earlier rows, less what
// it gives to later ones.
static __global__ void gather_kernel(Matrix in_gradient, Matrix mixed, Matrix scalars, Matrix of_queries,
                                     Matrix of_reading_keys, Matrix of_writing_keys, DeltaInput in) {
    int size = in.rule.key_size, group = in.rule.value_heads / in.rule.key_heads;
    auto [row, first_head] = thread_place(in.rule.value_heads, group, WARP);
    if (row >= in.rows)
        return;
    DeltaCols cols = delta_cols(&in.rule, first_head);
    Floats<QUAD> query = load_vector(floats_at(mixed, row, cols.queries), size), query_sum = {};
    Floats<QUAD> key = load_vector(floats_at(mixed, row, cols.keys), size), key_sum = {};
    for (int member = 0; member < group; member++) {
        int head = first_head + member;
        RowScalars s = scalars_at(scalars, row, head);
        Floats<QUAD> of_query = load_vector(floats_at(of_queries, row, head * size), size);
        Floats<QUAD> of_reading = load_vector(floats_at(of_reading_keys, row, head * size), size);
        Floats<QUAD> of_writing = load_vector(floats_at(of_writing_keys, row, head * size), size);
        float weakness = activation_apply(ACTIVATION_SIGMOID, -*floats_at(in, row, cols.strengths + member));
        UNROLLED
        for (int i = 0; i < QUAD; i++) {
            query_sum[i] += of_query[i] + s.backward_sum * key[i];
            key_sum[i] += of_reading[i] + of_writing[i] + s.backward_sum * query[i];
        }
        float taken = vector_dot(query, of_query) + vector_dot(key, of_reading), given = vector_dot(key, of_writing);
        __syncwarp();
        if (lane_col() == 0) {
            *floats_at(in_gradient, row, cols.strengths + member) =
                (given + s.query_dot_key * s.backward_sum) * weakness;
            scalars_at(scalars, row, head).backward_sum = taken - given;
        }
    }
    store_vector(floats_at(mixed, row, cols.queries), size, query_sum);
    store_vector(floats_at(mixed, row, cols.keys), size, key_sum);
}

// A block takes one segment of one head. Head 0 also clears the padding.
static __global__ void steps_backward_kernel(Matrix in_gradient, Matrix scalars, Matrix anchors, DeltaInput in) {
    float *differences = shared_memory<float>();
    int head = blockIdx.y, parts = in.rule.value_size / WARP_COLS;
    int64_t row = (int64_t)blockIdx.x * SEGMENT + threadIdx.x;
    differences[threadIdx.x] = row < in.rows ? scalars_at(scalars, row, head).backward_sum : 0;
    __syncthreads();
    if (row >= in.rows)
        return;
    float sum = 0;
    for (int part = 0; blockIdx.x < anchors.rows && part < parts; part++)
        sum += *floats_at(anchors, blockIdx.x, head * parts + part);
    for (int later = SEGMENT - 1; later >= (int)threadIdx.x; later--)
        sum += differences[later];
    DeltaCols cols = delta_cols(&in.rule, head);
    *floats_at(in_gradient, row, cols.steps) =
        delta_step_gradient(&in.rule, head, *floats_at(in, row, cols.steps), sum);
    for (int col = cols.padding; head == 0 && col < in_gradient.cols; col++)
        *floats_at(in_gradient, row, col) = 0;
}

// Gives the bytes taken. `memory` is NULL if only they are wanted.
static size_t lay_out(DeltaWork &work, void *memory, const DeltaRule &rule, int64_t rows, bool backward) {
    size_t bytes = 0;
    auto take = [&](int64_t count, int64_t cols) {
        Matrix matrix = matrix_dense(memory ? (char *)memory + bytes : nullptr, TYPE_F32, count, cols);
        bytes += round_up(matrix_bytes(matrix), 256);
        return matrix;
    };
    int64_t keys = rule.value_heads * rule.key_size, values = rule.value_heads * rule.value_size;
    int64_t backward_rows = backward ? rows : 0, edges = std::max<int64_t>(backward_rows - 1, 0) / SEGMENT;
    work = {take(rows, delta_channels(&rule)),
            take(rows, rule.value_heads * sizeof(RowScalars) / sizeof(float)),
            take(rows, values),
            take(backward_rows, values),
            take(backward_rows, keys),
            take(backward_rows, keys),
            take(backward_rows, keys),
            take(edges, delta_tail_offset(&rule)),
            take(edges, values / WARP_COLS)};
    return bytes;
}

size_t gpu_delta_work_bytes(Device *, const DeltaRule *rule, int64_t rows, bool backward) {
    DeltaWork work;
    return lay_out(work, nullptr, *rule, rows, backward);
}

// Everything up to the reads. `state` is NULL in a backward call.
static DeltaWork read_rows(Gpu &gpu, const DeltaInput &in, void *memory, float *state) {
    DeltaWork work;
    lay_out(work, memory, in.rule, in.rows, !state);
    delta_mix(gpu, work.mixed, in, state ? state + delta_tail_offset(&in.rule) : nullptr);
    int width = delta_cols(&in.rule, 0).keys;
    Matrix queries = matrix_cols(work.mixed, 0, width), keys = matrix_cols(work.mixed, width, width);
    LAUNCH(gpu, scalars_kernel, grid_of_heads(keys, in.rule.key_size), work.scalars, queries, keys, in);
    delta_scan(gpu, work, in, state);
    return work;
}

void gpu_delta(Device *device, const Delta *call) {
    Gpu &gpu = gpu_enter(device);
    if (!require_quads(gpu, "delta", call->out, call->in))
        return;
    DeltaInput in = {call->in, *call->rule, call->start};
    DeltaWork work = read_rows(gpu, in, call->work, call->state);
    LAUNCH(gpu, gate_kernel, grid_of_threads(in.rows * in.rule.value_heads * WARP), call->out, work.reads, in);
}

void gpu_delta_backward(Device *device, Matrix in_gradient, Matrix out_gradient, const Delta *call) {
    Gpu &gpu = gpu_enter(device);
    if (!require_quads(gpu, "delta_backward", in_gradient, out_gradient, call->in))
        return;
    DeltaInput in = {call->in, *call->rule, 0};
    DeltaWork work = read_rows(gpu, in, call->work, nullptr);
    LAUNCH(gpu, gate_backward_kernel, grid_of_threads(in.rows * in.rule.value_heads * WARP), in_gradient, work.reads,
           work.scalars, out_gradient, work.writes, in);
    delta_scan_backward(gpu, work, in);
    LAUNCH(gpu, gather_kernel, grid_of_threads(in.rows * in.rule.key_heads * WARP), in_gradient, work.mixed,
           work.scalars, work.of_queries, work.of_reading_keys, work.of_writing_keys, in);
    Grid segments = {divide_up(in.rows, SEGMENT), SEGMENT, SEGMENT * sizeof(float), in.rule.value_heads};
    LAUNCH(gpu, steps_backward_kernel, segments, in_gradient, work.scalars, work.anchors, in);
    delta_mix_backward(gpu, in_gradient, work.mixed, in);
}
