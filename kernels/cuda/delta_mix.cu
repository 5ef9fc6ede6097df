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

// Calls use(row, what was convolved, its SiLU, the factor that makes that a unit vector or 0) for the rows of the run.
template <typename Use>
static __device__ __forceinline__ void for_mixed(Run run, const DeltaInput &in, const float *tail, Use use) {
    if (run.first_row >= in.rows)
        return;
    Floats<QUAD> convolved[RUN] = {};
    convolve(convolved, in.rule, run, [&](int r) {
        const float *row = delta_input_row(in, &in.rule, in.start ? tail : nullptr, run.first_row + r);
        return row ? load_vector(row + run.col, run.size) : Floats<QUAD>{};
    });
    UNROLLED
    for (int r = 0; r < RUN; r++) {
        Floats<QUAD> x;
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            x[i] = activation_apply(ACTIVATION_SILU, convolved[r][i]);
        if (run.first_row + r < in.rows)
            use(run.first_row + r, convolved[r], x, run.length ? delta_unit_factor(vector_dot(x, x)) : 0);
    }
}

template <typename P> static __global__ void mix_kernel(Parts mixed, DeltaInput in, const float *tail) {
    Run run = warp_run(in.rule);
    for_mixed(run, in, tail, [&](int64_t row, Floats<QUAD>, Floats<QUAD> x, float unit_factor) {
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            x[i] *= run.length ? unit_factor * run.length : 1;
        store_vector<P>(parts_cols(mixed, run.col, run.size), row, x);
    });
}

// In place, to the gradient of what was convolved.
static __global__ void mix_backward_kernel(Matrix of_mixed, DeltaInput in) {
    Run run = warp_run(in.rule);
    for_mixed(run, in, nullptr, [&](int64_t row, Floats<QUAD> convolved, Floats<QUAD> x, float unit_factor) {
        float *place = floats_at(of_mixed, row, run.col), factor = run.length ? unit_factor * run.length : 1;
        Floats<QUAD> given = load_vector(place, run.size);
        float along = run.length ? vector_dot(given, x) * unit_factor * unit_factor : 0;
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            given[i] = factor * (given[i] - x[i] * along) * activation_slope(ACTIVATION_SILU, convolved[i]);
        store_vector(place, run.size, given);
    });
}

// Oldest row first, because a short call keeps some of the old tail.
static __global__ void keep_tail_kernel(float *tail, DeltaInput in) {
    int channels = delta_channels(&in.rule), kept = in.rule.taps - 1;
    auto [beyond, col] = thread_place(channels, 1);
    for (int r = 0; !beyond && r < kept; r++) {
        const float *row = delta_input_row(in, &in.rule, in.start ? tail : nullptr, in.rows - kept + r);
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

void delta_mix(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state, NumberType type) {
    // An empty tail would lie past the state's end.
    float *tail = in.rule.taps > 1 ? state + delta_tail_offset(&in.rule) : nullptr;
    with_precision(type, [&](auto precision) {
        LAUNCH(gpu, mix_kernel<decltype(precision)>, grid_of_runs(in), work.mixed, in, tail);
    });
    if (tail)
        LAUNCH(gpu, keep_tail_kernel, grid_of_threads(work.mixed.cols), tail, in);
}

void delta_mix_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    LAUNCH(gpu, mix_kernel<BackwardPrecision>, grid_of_runs(in), work.mixed, in, (const float *)nullptr);
}

void delta_mix_backward(Gpu &gpu, Matrix in_gradient, Matrix of_mixed, const DeltaInput &in) {
    LAUNCH(gpu, mix_backward_kernel, grid_of_runs(in), of_mixed, in);
    LAUNCH(gpu, convolve_backward_kernel, grid_of_runs(in), in_gradient, of_mixed, in);
}
