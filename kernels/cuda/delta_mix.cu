// The delta rule's convolution, SiLU and unit vectors. A warp takes one query, key or value over a run of rows.
#include "kernels/cuda/delta.cuh"

constexpr int RUN = 8;

struct Run {
    int64_t first_row;
    int col, size;
    float length; // that it is scaled to; 0 for a value
};

SHARED_INLINE int vectors_of_row(const DeltaRule &rule) {
    return 2 * rule.key_heads + rule.value_heads;
}

static Grid grid_of_runs(const DeltaInput &in) {
    return grid_of_threads(divide_up(in.rows, RUN) * vectors_of_row(in.rule) * WARP);
}

static __device__ __forceinline__ Run warp_run(const DeltaRule &rule) {
    Place place = thread_place(vectors_of_row(rule), 1, WARP);
    int vector = place.col, value = vector - 2 * rule.key_heads;
    if (value >= 0)
        return {place.row * RUN, delta_cols(&rule, value).values, rule.value_size, 0};
    return {place.row * RUN, vector * rule.key_size, rule.key_size,
            vector < rule.key_heads ? delta_query_length(&rule) : 1};
}

// sums[r] is the sum over ages of the filter times read(r - age).
template <typename Read>
static __device__ __forceinline__ void convolve(Floats<QUAD> (&sums)[RUN], const DeltaRule &rule, Run run, Read read) {
    constexpr int OLDEST = DELTA_TAPS_MAX - 1;
    Floats<QUAD> x[OLDEST + RUN];
    UNROLLED
    for (int r = -OLDEST; r < RUN; r++)
        x[OLDEST + r] = r > -rule.taps ? read(r) : Floats<QUAD>{};
    UNROLLED
    for (int age = 0; age <= OLDEST; age++) {
        if (age >= rule.taps || lane_col() >= run.size)
            continue;
        UNROLLED
        for (int i = 0; i < QUAD; i++) {
            float weight = rule.filter[(run.col + lane_col() + i + 1) * rule.taps - 1 - age];
            UNROLLED
            for (int r = 0; r < RUN; r++)
                sums[r][i] += weight * x[OLDEST + r - age][i];
        }
    }
}

// NULL where the convolution reads zeros.
static __device__ __forceinline__ const float *input_row(const DeltaInput &in, const float *tail, int64_t row) {
    if (row >= 0)
        return row < in.rows ? floats_at(in, row, 0) : nullptr;
    return in.start ? tail + (in.rule.taps - 1 + row) * delta_channels(&in.rule) : nullptr;
}

// In the backward direction, `mixed` holds their gradient, and gets the gradient of what was convolved.
template <bool BACKWARD> static __global__ void mix_kernel(Matrix mixed, DeltaInput in, const float *tail) {
    Run run = warp_run(in.rule);
    if (run.first_row >= in.rows)
        return;
    Floats<QUAD> convolved[RUN] = {};
    convolve(convolved, in.rule, run, [&](int r) {
        const float *row = input_row(in, tail, run.first_row + r);
        return row ? load_vector(row + run.col, run.size) : Floats<QUAD>{};
    });
    UNROLLED
    for (int r = 0; r < RUN; r++) {
        if (run.first_row + r >= in.rows)
            continue;
        float *place = floats_at(mixed, run.first_row + r, run.col);
        Floats<QUAD> x, given = BACKWARD ? load_vector(place, run.size) : Floats<QUAD>{};
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            x[i] = activation_apply(ACTIVATION_SILU, convolved[r][i]);
        float factor = 1, along = 0;
        if (run.length) {
            float unit_factor = delta_unit_factor(vector_dot(x, x));
            factor = unit_factor * run.length;
            along = BACKWARD ? vector_dot(given, x) * unit_factor * unit_factor : 0;
        }
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            x[i] = factor *
                   (BACKWARD ? (given[i] - x[i] * along) * activation_slope(ACTIVATION_SILU, convolved[r][i]) : x[i]);
        store_vector(place, run.size, x);
    }
}

// Oldest row first, because a short call keeps some of the old tail.
static __global__ void keep_tail_kernel(float *tail, DeltaInput in) {
    int channels = delta_channels(&in.rule), kept = in.rule.taps - 1;
    auto [beyond, col] = thread_place(channels, 1);
    for (int r = 0; !beyond && r < kept; r++) {
        const float *row = input_row(in, tail, in.rows - kept + r);
        tail[r * channels + col] = row ? row[col] : 0;
    }
}

// The same convolution, with time reversed.
static __global__ void convolve_backward_kernel(Matrix in_gradient, Matrix of_convolved, DeltaInput in) {
    Run run = warp_run(in.rule);
    int64_t last_row = run.first_row + RUN - 1;
    Floats<QUAD> sums[RUN] = {};
    convolve(sums, in.rule, run, [&](int r) {
        return last_row - r < in.rows ? load_vector(floats_at(of_convolved, last_row - r, run.col), run.size)
                                      : Floats<QUAD>{};
    });
    UNROLLED
    for (int r = 0; r < RUN; r++)
        if (last_row - r < in.rows)
            store_vector(floats_at(in_gradient, last_row - r, run.col), run.size, sums[r]);
}

void delta_mix(Gpu &gpu, Matrix mixed, const DeltaInput &in, float *tail) {
    if (in.rule.taps == 1)
        tail = nullptr; // it is empty, and lies past the state's end
    LAUNCH(gpu, mix_kernel<false>, grid_of_runs(in), mixed, in, tail);
    if (tail)
        LAUNCH(gpu, keep_tail_kernel, grid_of_threads(mixed.cols), tail, in);
}

void delta_mix_backward(Gpu &gpu, Matrix in_gradient, Matrix of_mixed, const DeltaInput &in) {
    LAUNCH(gpu, mix_kernel<true>, grid_of_runs(in), of_mixed, in, (const float *)nullptr);
    LAUNCH(gpu, convolve_backward_kernel, grid_of_runs(in), in_gradient, of_mixed, in);
}
