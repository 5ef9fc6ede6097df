// The delta rule's walks along the rows, with the state in registers. The columns of a state do not meet, so each
// block takes a slice of them. A row costs four operations on each value of the state; the chunked form needs over
// five, which pays only on tensor cores.
//
// The gradients of queries and keys are sums over the value columns. Two more walks give them, on the transposed state
// and its gradient, once the writes and the values' gradient are known.
#include "kernels/cuda/delta.cuh"

// A thread holds PART rows of a PAIR of columns. Neighbouring lanes hold the same rows, so that they share loads.
constexpr int PAIR = 2, ROW_LANES = WARP_COLS / PAIR, PART = DELTA_SIZE_MAX * ROW_LANES / WARP;
constexpr int SCAN_THREADS = SLICE / WARP_COLS * WARP;

// Rows are fetched a stage at a time. A burst has no branch: each lane that holds a column stores one of its rows.
constexpr int STAGE = 16, BURST = WARP / WARP_COLS;
static_assert(SEGMENT % STAGE == 0 && STAGE % BURST == 0);

static __device__ __forceinline__ int part_row(int i) {
    return (i / QUAD * (WARP / ROW_LANES) + threadIdx.x % WARP / ROW_LANES) * QUAD + i % QUAD;
}

// Within the slice. The halves of a warp hold a pair in opposite orders, so that one shuffle swaps what each lacks.
static __device__ __forceinline__ int pair_col(int c) {
    return threadIdx.x / WARP * WARP_COLS + threadIdx.x % ROW_LANES * PAIR + (c ^ (threadIdx.x % WARP / (WARP / 2)));
}

static __device__ __forceinline__ int slice_start() {
    return blockIdx.x * SLICE;
}

// The thread's share of a state, or of its transpose.
struct Share {
    float values[PART][PAIR] = {};

    // The first COLS of the thread's columns, times a vector. The whole warp must call it.
    template <int COLS> __device__ __forceinline__ Floats<COLS> times(Floats<PART> &x) const {
        float chains[PAIR][2] = {};
        UNROLLED
        for (int i = 0; i < PART; i++)
            UNROLLED
        for (int c = 0; c < PAIR; c++)
            chains[c][i % 2] += values[i][c] * x[i];
        Floats<COLS> sums;
        UNROLLED
        for (int c = 0; c < COLS; c++)
            sums[c] = chains[c][0] + chains[c][1] +
                      __shfl_xor_sync(0xFFFFFFFF, chains[1 - c][0] + chains[1 - c][1], WARP / 2);
        UNROLLED
        for (int step = WARP / 4; step >= ROW_LANES; step /= 2)
            UNROLLED
        for (int c = 0; c < COLS; c++)
            sums[c] += __shfl_xor_sync(0xFFFFFFFF, sums[c], step);
        return sums;
    }

    template <typename Visit> __device__ __forceinline__ void for_each(Visit visit) {
        UNROLLED
        for (int i = 0; i < PART; i++)
            UNROLLED
        for (int c = 0; c < PAIR; c++)
            visit(values[i][c], i, c);
    }

    __device__ __forceinline__ void scale(float factor) {
        for_each([&](float &value, int, int) { value *= factor; });
    }

    __device__ __forceinline__ void add_outer(Floats<PART> &x, Floats<PAIR> y, float factor = 1) {
        for_each([&](float &value, int i, int c) { value += x[i] * (factor * y[c]); });
    }

    // Calls visit(the thread's value, the same value of the block's head in `states`).
    template <typename Visit>
    __device__ __forceinline__ void beside(float *states, const DeltaRule &rule, Visit visit) {
        float *slice = states + (int64_t)blockIdx.y * rule.key_size * rule.value_size + slice_start();
        for_each([&](float &value, int i, int c) {
            if (part_row(i) < rule.key_size && slice_start() + pair_col(c) < rule.value_size)
                visit(value, slice[part_row(i) * rule.value_size + pair_col(c)]);
        });
    }
};

// One head's columns of a matrix.
struct Strip {
    float *data;
    int stride, cols;

    __device__ __forceinline__ Strip(Matrix matrix, int first, int count)
        : data(floats_at(matrix, 0, first)), stride(matrix.stride), cols(count) {
    }

    // Starts to copy a stage of rows, with zeros outside the strip.
    template <int WIDTH>
    __device__ __forceinline__ void fetch(float (&to)[STAGE][WIDTH], int first_row, int rows, int first_col) const {
        constexpr int QUADS = WIDTH / QUAD;
        UNROLLED
        for (int first = 0; first < STAGE * QUADS; first += SCAN_THREADS) {
            int r = first / QUADS + threadIdx.x / QUADS, col = threadIdx.x % QUADS * QUAD;
            bool inside = first_row + r < rows && first_col + col < cols;
            if (STAGE * QUADS >= SCAN_THREADS || r < STAGE)
                copy_async(&to[r][col], inside ? data + (int64_t)(first_row + r) * stride + first_col + col : data,
                           inside);
        }
    }
};

// A row has vectors that run along the state's rows, and others that run across its columns.
template <int ALONG, int ACROSS> struct Fetched {
    float along[ALONG][STAGE][DELTA_SIZE_MAX], across[ACROSS][STAGE][SLICE], scalars[STAGE][QUAD];
};

template <int ALONG, int ACROSS> struct Row {
    Floats<PART> along[ALONG];
    Floats<PAIR> across[ACROSS];
    RowScalars scalars;
};

// A row past the end leaves the state as it is.
template <int ALONG, int ACROSS>
static __device__ __forceinline__ Row<ALONG, ACROSS> read_row(const Fetched<ALONG, ACROSS> &fetched, int r,
                                                              bool past_end) {
    Row<ALONG, ACROSS> row;
    UNROLLED
    for (int v = 0; v < ALONG; v++)
        UNROLLED
    for (int i = 0; i < PART; i += QUAD) {
        Floats<QUAD> quad = load<QUAD>(&fetched.along[v][r][part_row(i)]);
        UNROLLED
        for (int j = 0; j < QUAD; j++)
            row.along[v][i + j] = quad[j];
    }
    UNROLLED
    for (int v = 0; v < ACROSS; v++)
        row.across[v] = {{fetched.across[v][r][pair_col(0)], fetched.across[v][r][pair_col(1)]}};
    Floats<QUAD> scalars = load<QUAD>(fetched.scalars[r]);
    row.scalars = {past_end ? 1 : scalars[0], scalars[1], scalars[2], 0};
    return row;
}

// step(row) gives the row's value in each of `out`, for the first of the thread's columns. between(segment) is called
// at the end of every segment but the last.
template <bool REVERSED, int OUTS, int ALONG, int ACROSS, typename Step, typename Between>
static __device__ __forceinline__ void scan(const Strip (&out)[OUTS], const Strip (&along)[ALONG],
                                            const Strip (&across)[ACROSS], Matrix scalars, Step step, Between between) {
    auto *buffers = shared_memory<Fetched<ALONG, ACROSS>>();
    int rows = scalars.rows, stages = divide_up(rows, STAGE);
    auto first_row_of = [&](int stage) { return (REVERSED ? stages - 1 - stage : stage) * STAGE; };
    int col = slice_start() + pair_col(0), turn = threadIdx.x / ROW_LANES % BURST;
    NOT_UNROLLED
    for (int stage = -1; stage < stages; stage++) {
        wait_for_copies();
        __syncthreads();
        if (stage + 1 < stages) {
            auto &next = buffers[(stage + 1) % 2];
            int first_row = first_row_of(stage + 1);
            UNROLLED
            for (int v = 0; v < ALONG; v++)
                along[v].fetch(next.along[v], first_row, rows, 0);
            UNROLLED
            for (int v = 0; v < ACROSS; v++)
                across[v].fetch(next.across[v], first_row, rows, slice_start());
            Strip(scalars, blockIdx.y * QUAD, QUAD).fetch(next.scalars, first_row, rows, 0);
        }
        if (stage < 0)
            continue;
        int first_row = first_row_of(stage), edge = REVERSED ? first_row + STAGE : first_row;
        if (stage > 0 && edge % SEGMENT == 0)
            between(edge / SEGMENT - 1);
        int count = min(STAGE, (int)round_up(rows - first_row, BURST));
        NOT_UNROLLED
        for (int done = 0; done < count; done += BURST) {
            auto row_of = [&](int i) { return REVERSED ? count - 1 - done - i : done + i; };
            Floats<OUTS> kept = {};
            UNROLLED
            for (int i = 0; i < BURST; i++) {
                auto results = step(read_row(buffers[stage % 2], row_of(i), first_row + row_of(i) >= rows));
                UNROLLED
                for (int v = 0; v < OUTS; v++)
                    kept[v] = i == turn ? results[v] : kept[v];
            }
            int64_t row = first_row + row_of(turn);
            UNROLLED
            for (int v = 0; v < OUTS; v++)
                if (row < rows && col < out[v].cols)
                    out[v].data[row * out[v].stride + col] = kept[v];
        }
    }
}

// The block's head in each matrix.
struct Head {
    Strip queries, keys, values;

    __device__ __forceinline__ Head(Matrix mixed, const DeltaRule &rule)
        : queries(mixed, delta_cols(&rule, blockIdx.y).queries, rule.key_size),
          keys(mixed, delta_cols(&rule, blockIdx.y).keys, rule.key_size),
          values(mixed, delta_cols(&rule, blockIdx.y).values, rule.value_size) {
    }

    __device__ __forceinline__ Strip like_keys(Matrix matrix) const {
        return {matrix, (int)blockIdx.y * keys.cols, keys.cols};
    }

    __device__ __forceinline__ Strip like_values(Matrix matrix) const {
        return {matrix, (int)blockIdx.y * values.cols, values.cols};
    }
};

template <bool FOR_BACKWARD>
static __global__ void __launch_bounds__(SCAN_THREADS, 1)
    state_kernel(Matrix reads, Matrix writes, Matrix checkpoints, Matrix mixed, Matrix scalars, DeltaInput in,
                 float *kept_state) {
    Head head(mixed, in.rule);
    Share state;
    auto keep = [](float value, float &kept) { kept = value; };
    if (in.start)
        state.beside(kept_state, in.rule, [](float &value, float kept) { value = kept; });
    auto step = [&](Row<2, 1> row) {
        auto &[key, query] = row.along;
        RowScalars s = row.scalars;
        Floats<PAIR> held = state.times<PAIR>(key), write;
        float recalled = state.times<1>(query)[0];
        UNROLLED
        for (int c = 0; c < PAIR; c++)
            write[c] = s.strength * (row.across[0][c] - s.decay * held[c]);
        state.scale(s.decay);
        state.add_outer(key, write);
        return Floats<2>{{s.decay * recalled + s.query_dot_key * write[0], write[0]}};
    };
    const Strip along[] = {head.keys, head.queries};
    if constexpr (FOR_BACKWARD) {
        scan<false>({head.like_values(reads), head.like_values(writes)}, along, {head.values}, scalars, step,
                    [&](int segment) { state.beside(floats_at(checkpoints, segment, 0), in.rule, keep); });
    } else {
        scan<false>({head.like_values(reads)}, along, {head.values}, scalars, step, [](int) {});
        state.beside(kept_state, in.rule, keep);
    }
}

static __global__ void __launch_bounds__(SCAN_THREADS, 1)
    of_values_kernel(Matrix mixed, Matrix anchors, Matrix of_reads, Matrix checkpoints, Matrix scalars, DeltaInput in) {
    Head head(mixed, in.rule);
    Share of_state;
    auto step = [&](Row<2, 1> row) {
        auto &[key, query] = row.along;
        RowScalars s = row.scalars;
        Floats<PAIR> of_value = of_state.times<PAIR>(key), of_read = row.across[0];
        UNROLLED
        for (int c = 0; c < PAIR; c++)
            of_value[c] = s.strength * (of_value[c] + s.query_dot_key * of_read[c]);
        of_state.scale(s.decay);
        of_state.add_outer(query, of_read, s.decay);
        of_state.add_outer(key, of_value, -s.decay);
        return of_value;
    };
    scan<true>({head.values}, {head.keys, head.queries}, {head.like_values(of_reads)}, scalars, step, [&](int segment) {
        float sum = 0;
        of_state.beside(floats_at(checkpoints, segment, 0), in.rule,
                        [&](float gradient, float value) { sum += gradient * value; });
        sum = lanes_reduce<WARP>(sum, Sum());
        if (threadIdx.x % WARP == 0 && slice_start() + pair_col(0) < in.rule.value_size)
            *floats_at(anchors, segment, (blockIdx.y * in.rule.value_size + slice_start() + pair_col(0)) / WARP_COLS) =
                sum;
    });
}

// Both walks on transposes, side by side. A row's effect on itself is left out.
static __global__ void __launch_bounds__(SCAN_THREADS, 2)
    of_keys_kernel(Matrix of_queries, Matrix of_reading_keys, Matrix of_writing_keys, Matrix mixed, Matrix writes,
                   Matrix of_reads, Matrix scalars, DeltaInput in) {
    Head head(mixed, in.rule);
    const Strip along[] = {head.like_values(writes), head.like_values(of_reads), head.values};
    Share share;
    auto state_step = [&](Row<3, 1> row) {
        auto &[write, of_read, of_value] = row.along;
        share.scale(row.scalars.decay);
        Floats<2> of_query_and_key = {{share.times<1>(of_read)[0], -share.times<1>(of_value)[0]}};
        share.add_outer(write, row.across[0]);
        return of_query_and_key;
    };
    auto gradient_step = [&](Row<3, 2> row) {
        auto &[write, of_read, of_value] = row.along;
        auto &[key, query] = row.across;
        Floats<1> of_key = share.times<1>(write);
        share.add_outer(of_read, query);
        share.add_outer(of_value, key, -1);
        share.scale(row.scalars.decay);
        return of_key;
    };
    if (blockIdx.z == 0)
        scan<false>({head.like_keys(of_queries), head.like_keys(of_reading_keys)}, along, {head.keys}, scalars,
                    state_step, [](int) {});
    else
        scan<true>({head.like_keys(of_writing_keys)}, along, {head.keys, head.queries}, scalars, gradient_step,
                   [](int) {});
}

template <int ALONG, int ACROSS> static Grid grid_of_slices(const DeltaRule &rule, int cols, int walks = 1) {
    static_assert(2 * sizeof(Fetched<ALONG, ACROSS>) <= SHARED_BYTES_LIMIT);
    return {divide_up(cols, SLICE), SCAN_THREADS, 2 * sizeof(Fetched<ALONG, ACROSS>), rule.value_heads, walks};
}

void delta_scan(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state) {
    auto delta_state = state ? state_kernel<false> : state_kernel<true>;
    Grid grid = grid_of_slices<2, 1>(in.rule, in.rule.value_size);
    LAUNCH(gpu, delta_state, grid, work.reads, work.writes, work.checkpoints, work.mixed, work.scalars, in, state);
}

void delta_scan_backward(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    Grid of_values = grid_of_slices<2, 1>(in.rule, in.rule.value_size);
    LAUNCH(gpu, of_values_kernel, of_values, work.mixed, work.anchors, work.reads, work.checkpoints, work.scalars, in);
    Grid of_keys = grid_of_slices<3, 2>(in.rule, in.rule.key_size, 2);
    LAUNCH(gpu, of_keys_kernel, of_keys, work.of_queries, work.of_reading_keys, work.of_writing_keys, work.mixed,
           work.writes, work.reads, work.scalars, in);
}
