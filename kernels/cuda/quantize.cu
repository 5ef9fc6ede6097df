// A warp takes a TokenGroup of one head, so its lanes share a format. Each lane runs the format's own definition on one
// vector, or some channels, in shared memory: a new format needs no code here.
#include "kernels/cuda/rows.cuh"

// To and from global memory, eight lanes move one vector. With an odd stride, both ways of access spread over the
// banks.
constexpr int VECTOR_LANES = 8, VECTORS_AT_ONCE = WARP / VECTOR_LANES, PADDING = 1;
static_assert(TOKEN_GROUP == WARP);

static __global__ void quantize_kernel(Quantize call) {
    int size = call.head_size, stride = size + PADDING, heads = (int)call.in.cols / size, head = blockIdx.x % heads;
    TokenGroup group = token_group(call.start, call.in.rows, blockIdx.x / heads);
    int64_t first_row = group.first;
    int count = group.count;
    int lane = threadIdx.x, first_vector = lane / VECTOR_LANES, first_col = lane % VECTOR_LANES * QUAD;
    float *vectors = shared_memory<float>();
    auto load_input = [&](int vector, int col) {
        const float *in = (const float *)call.in.data + (first_row + vector) * call.in.stride + head * size;
        return vector < count ? load<QUAD>(in + col) : Floats<QUAD>{};
    };

    for (int col = first_col; col < size; col += VECTOR_LANES * QUAD) {
        Floats<QUAD> in_flight[VECTOR_LANES];
        UNROLLED
        for (int n = 0; n < VECTOR_LANES; n++)
            in_flight[n] = load_input(first_vector + n * VECTORS_AT_ONCE, col);
        UNROLLED
        for (int n = 0; n < VECTOR_LANES; n++)
            for (int i = 0; i < QUAD; i++)
                vectors[(first_vector + n * VECTORS_AT_ONCE) * stride + col + i] = in_flight[n][i];
    }
    __syncwarp();
    Format format = call.formats[head];
    if (lane < count && call.waited)
        format_wait(vectors + lane * stride, size, format);
    if (lane < count)
        format_enter(vectors + lane * stride, size, format);
    __syncwarp();
    if (format_spans_tokens(format, call.keys))
        for (int channel = lane; channel < size; channel += WARP)
            channel_round_trip(vectors + channel, count, stride, format);
    else if (lane < count)
        vector_round_trip(vectors + lane * stride, size, format, call.scales, call.start + first_row + lane);
    __syncwarp();
    if (lane < count)
        format_leave(vectors + lane * stride, size, format);
    __syncwarp();

    for (int vector = first_vector; vector < count; vector += VECTORS_AT_ONCE)
        for (int col = first_col; col < size; col += VECTOR_LANES * QUAD) {
            Floats<QUAD> x = call.difference ? load_input(vector, col) : Floats<QUAD>{};
            UNROLLED
            for (int i = 0; i < QUAD; i++)
                x[i] = vectors[vector * stride + col + i] - x[i];
            store(call.out, first_row + vector, head * size + col, x);
        }
}

void gpu_quantize(Device *device, const Quantize *call) {
    Gpu &gpu = gpu_enter(device);
    Grid grid = {token_group_count(call->start, call->in.rows) * (call->in.cols / call->head_size), WARP,
                 WARP * (call->head_size + PADDING) * sizeof(float)};
    if (require_quads(gpu, "quantize", call->out, call->in))
        LAUNCH(gpu, quantize_kernel, grid, *call);
}
