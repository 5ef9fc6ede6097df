#include "kernels/cuda/rows.cuh"

// A lane writes only values that it has read, and after the norm's sum, so `out` may be `in`.
template <int WIDTH> static __global__ void rope_kernel(Matrix out, Matrix in, Rope rope) {
    constexpr int STEP = HEAD_LANES * WIDTH;
    Place place = thread_place(in.cols, rope.head_size, HEAD_LANES);
    int first = threadIdx.x % HEAD_LANES * WIDTH, half = rope.table.cols / 2;
    bool inside = place.row < in.rows;
    const float *head = (const float *)matrix_at(in, inside ? place.row : 0, place.col);

    float scale = 1;
    if (rope.norm_weight) {
        float squares = 0;
        for (int col = first; inside && col < rope.head_size; col += STEP)
            for (float x : load<WIDTH>(head + col).values)
                squares += x * x;
        scale = 1 / sqrtf(lanes_reduce<HEAD_LANES>(squares, Sum()) / rope.head_size + rope.norm_epsilon);
    }
    if (!inside)
        return;
    auto load_normed = [&](int col) {
        Floats<WIDTH> x = load<WIDTH>(head + col);
        if (rope.norm_weight) {
            Floats<WIDTH> weight = load<WIDTH>(rope.norm_weight + col);
            UNROLLED
            for (int i = 0; i < WIDTH; i++)
                x[i] *= scale * weight[i];
        }
        return x;
    };

    const float *angles = (const float *)matrix_at(rope.table, rope.positions[place.row], 0);
    for (int col = first; col < half; col += STEP) {
        Floats<WIDTH> a = load_normed(col), b = load_normed(half + col);
        Floats<WIDTH> cosine = load<WIDTH>(angles + col), sine = load<WIDTH>(angles + half + col);
        UNROLLED
        for (int i = 0; i < WIDTH; i++) {
            cosine[i] *= rope.cosine_factor;
            sine[i] *= rope.sine_factor;
            float turned = a[i] * cosine[i] - b[i] * sine[i];
            b[i] = b[i] * cosine[i] + a[i] * sine[i];
            a[i] = turned;
        }
        store(out, place.row, place.col + col, a);
        store(out, place.row, place.col + half + col, b);
    }
    for (int col = 2 * half + first; col < rope.head_size; col += STEP)
        store(out, place.row, place.col + col, load_normed(col));
}

static __global__ void interleaved_rope_kernel(Matrix out, Matrix in, Rope rope) {
    auto [row, col] = thread_place(in.cols, QUAD);
    if (row >= in.rows)
        return;
    Floats<QUAD> x = load<QUAD>(in, row, col);
    const float *angles = (const float *)matrix_at(rope.table, rope.positions[row], 0);
    int half = rope.table.cols / 2, first_pair = (int)col % rope.head_size / 2 - (rope.head_size / 2 - half);
    UNROLLED
    for (int i = 0; i < QUAD; i += 2) {
        int pair = first_pair + i / 2;
        if (pair < 0)
            continue;
        float cosine = angles[pair] * rope.cosine_factor, sine = angles[half + pair] * rope.sine_factor;
        float turned = x[i] * cosine - x[i + 1] * sine;
        x[i + 1] = x[i + 1] * cosine + x[i] * sine;
        x[i] = turned;
    }
    store(out, row, col, x);
}

void gpu_rope(Device *device, Matrix out, Matrix in, const Rope *rope) {
    Gpu &gpu = gpu_enter(device);
    if (rope->interleaved) {
        if (require_quads(gpu, "rope", out, in))
            LAUNCH(gpu, interleaved_rope_kernel, grid_of_threads(in.rows * in.cols / QUAD), out, in, *rope);
        return;
    }
    Grid grid = grid_of_heads(in, rope->head_size);
    if (fits_quads(out) && fits_quads(in) && fits_quads(rope->table) && rope->table.cols / 2 % QUAD == 0)
        LAUNCH(gpu, rope_kernel<QUAD>, grid, out, in, *rope);
    else
        LAUNCH(gpu, rope_kernel<1>, grid, out, in, *rope);
}
