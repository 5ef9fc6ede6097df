// The delta rule's walks from chunk to chunk. The columns of a state do not meet, so a warp keeps a few of them in its
// registers, transposed: every product then has its left operand in registers, and all results are transposed too.
//
// The gradients of queries and keys are sums over the value columns. They take two more walks, in which a warp keeps
// rows of the state or of its gradient. So no chunk's state is stored.
#include "kernels/cuda/delta_tile.cuh"

// Two warps of a block walk, and two fetch chunks for them. Larger blocks would leave most of a GPU idle.
constexpr int WALKERS = 2, FETCHERS = 2, WALK_THREADS = (WALKERS + FETCHERS) * WARP, BLOCK_COLS = WALKERS * WARP_COLS;

using State = Sums<WARP_COLS, DELTA_SIZE_MAX>;
using Slab = Sums<WARP_COLS, CHUNK_ROWS>; // the warp's columns of a chunk's rows

// The first of the warp's columns, within the head.
static __device__ __forceinline__ int warp_col() {
    return blockIdx.x * BLOCK_COLS + threadIdx.x / WARP * WARP_COLS;
}

static __device__ __forceinline__ Parts head_of(Parts parts, int size) {
    return parts_cols(parts, blockIdx.y * size, size);
}

static __device__ __forceinline__ Matrix head_of(Matrix matrix, int size) {
    return matrix_cols(matrix, blockIdx.y * size, size);
}

// A row has vectors that run along the warp's columns, and others that run across them.
template <typename P, int ALONG, int ACROSS> struct Fetched {
    ChunkTile<P, DELTA_SIZE_MAX> along[ALONG];
    ChunkTile<P, BLOCK_COLS> across[ACROSS];
    ChunkTile<P, CHUNK_ROWS> squares[2];
    ChunkDecays decays;

    __device__ __forceinline__ Slab slab(int which) const {
        Slab x;
        for_values(x, [&](int i, int j) {
            x.at(i, j) = across[which].at(x.col(j), threadIdx.x / WARP * WARP_COLS + x.row(i));
        });
        return x;
    }

    __device__ __forceinline__ void decay(State &state) const {
        for_values(state, [&](int i, int j) { state.at(i, j) *= decays.since_start[CHUNK_ROWS - 1]; });
    }
};

// Each fetching warp has one chunk in flight, if there is room.
template <typename Buffer>
constexpr int BUFFERS = (FETCHERS + 1) * sizeof(Buffer) <= SHARED_BYTES_LIMIT ? FETCHERS + 1 : 2;

static __device__ __forceinline__ Slab scaled(Slab x, const float *factors) {
    for_values(x, [&](int i, int j) { x.at(i, j) *= factors[x.col(j)]; });
    return x;
}

static __device__ __forceinline__ Slab negated(Slab x) {
    for_values(x, [&](int i, int j) { x.at(i, j) = -x.at(i, j); });
    return x;
}

template <bool TRANSPOSED, int DEPTH, typename Tile>
static __device__ __forceinline__ Slab product(const Sums<WARP_COLS, DEPTH> &a, const Tile &b) {
    Slab sums = {};
    add_product<TRANSPOSED>(sums, a, b);
    return sums;
}

static __device__ __forceinline__ void store_slab(Matrix to, int chunk, Slab x) {
    for_values(x, [&](int i, int j) {
        int row = chunk * CHUNK_ROWS + x.col(j), col = warp_col() + x.row(i);
        if (row < (int)to.rows && col < (int)to.cols)
            *floats_at(to, row, col) = x.at(i, j);
    });
}

template <typename P> static __device__ __forceinline__ void store_slab(Parts to, int chunk, Slab x) {
    for_values(x, [&](int i, int j) {
        if (j % 2)
            store_two_rows<P>(to, chunk * CHUNK_ROWS + x.col(j - 1), warp_col() + x.row(i), x.at(i, j - 1), x.at(i, j));
    });
}

// Calls visit(the lane's value, the same value of the block's head in `states`).
template <typename Visit>
static __device__ __forceinline__ void beside(State &state, float *states, const DeltaRule &rule, Visit visit) {
    int col = warp_col() + state.row(0);
    float *row = states + ((int64_t)blockIdx.y * rule.key_size + state.col(0)) * rule.value_size + col;
    UNROLLED
    for (int j = 0; j < state.OWN_COLS; row += (j % 2 ? 7 : 1) * rule.value_size, j++) {
        UNROLLED
        for (int i = 0; i < state.OWN_ROWS; i++)
            if (j / 2 * 8 < rule.key_size && col + i * 8 < rule.value_size)
                visit(state.at(i, j), row[i * 8]);
    }
}

static __device__ __forceinline__ bool is_walker() {
    return threadIdx.x < WALKERS * WARP;
}

// The walkers call step(what was fetched, the chunk's number) for each chunk.
template <typename P, bool REVERSED, int ALONG, int ACROSS, typename Step>
static __device__ __forceinline__ void walk(const Parts (&along)[ALONG], const Parts (&across)[ACROSS],
                                            const Squares &squares, Matrix decays, Step step) {
    auto *buffers = shared_memory<Fetched<P, ALONG, ACROSS>>();
    constexpr int STAGES = BUFFERS<Fetched<P, ALONG, ACROSS>>, AHEAD = STAGES - 1;
    int chunks = decays.rows, fetcher = (int)threadIdx.x / WARP - WALKERS;
    auto chunk_of = [&](int turn) { return REVERSED ? chunks - 1 - turn : turn; };
    auto fetch = [&](Fetched<P, ALONG, ACROSS> &to, int chunk) {
        int first_col = blockIdx.x * BLOCK_COLS, lane_float = threadIdx.x % WARP * QUAD;
        UNROLLED
        for (int i = 0; i < ALONG; i++)
            to.along[i].fetch(along[i], chunk);
        UNROLLED
        for (int i = 0; i < ACROSS; i++)
            to.across[i].fetch(parts_cols(across[i], first_col, across[i].cols - first_col), chunk);
        to.squares[0].fetch(head_of(squares.first, CHUNK_ROWS), chunk);
        to.squares[1].fetch(head_of(squares.second, CHUNK_ROWS), chunk);
        if (lane_float < 2 * CHUNK_ROWS)
            copy_async((float *)&to.decays + lane_float,
                       floats_at(decays, chunk, blockIdx.y * 2 * CHUNK_ROWS + lane_float), true);
    };
    NOT_UNROLLED
    for (int turn = -AHEAD; turn < chunks; turn++) {
        bool fetches = (turn + AHEAD) % AHEAD == fetcher;
        if (fetches)
            wait_for_copies();
        __syncthreads();
        if (fetches && turn + AHEAD < chunks)
            fetch(buffers[(turn + AHEAD) % STAGES], chunk_of(turn + AHEAD));
        else if (is_walker() && turn >= 0)
            step(buffers[turn % STAGES], chunk_of(turn));
    }
}

constexpr int SEGMENT_CHUNKS = SEGMENT / CHUNK_ROWS;

// A backward call has no `kept_state`.
template <typename P, bool FOR_BACKWARD>
static __global__ void __launch_bounds__(WALK_THREADS, 1)
    reads_kernel(DeltaWork work, DeltaInput in, float *kept_state) {
    MixedHead head = mixed_head(work.mixed, in.rule, blockIdx.y);
    State state = {};
    auto keep = [](float value, float &kept) { kept = value; };
    if (!FOR_BACKWARD && in.start && is_walker())
        beside(state, kept_state, in.rule, [](float &value, float kept) { value = kept; });
    walk<P, false>({head.queries, head.keys}, {head.values}, work.squares, work.decays, [&](auto &fetched, int chunk) {
        auto &[queries, keys] = fetched.along;
        auto &[reach, solve] = fetched.squares;
        if (FOR_BACKWARD && chunk && chunk % SEGMENT_CHUNKS == 0)
            beside(state, floats_at(work.checkpoints, chunk / SEGMENT_CHUNKS - 1, 0), in.rule, keep);
        Slab held = scaled(product<true>(state, keys), fetched.decays.since_start), lacking = fetched.slab(0);
        Slab reads = scaled(product<true>(state, queries), fetched.decays.since_start);
        for_values(held, [&](int i, int j) { lacking.at(i, j) -= held.at(i, j); });
        Slab writes = product<true>(lacking, solve);
        fetched.decay(state);
        add_product<false>(state, scaled(writes, fetched.decays.until_end), keys);
        add_product<true>(reads, writes, reach);
        store_slab(head_of(work.reads, in.rule.value_size), chunk, reads);
        if constexpr (FOR_BACKWARD)
            store_slab<P>(head_of(work.writes, in.rule.value_size), chunk, writes);
    });
    if (!FOR_BACKWARD && is_walker())
        beside(state, kept_state, in.rule, keep);
}

using Backward = BackwardPrecision;

static __global__ void __launch_bounds__(WALK_THREADS, 1) of_values_kernel(DeltaWork work, DeltaInput in) {
    MixedHead head = mixed_head(work.mixed, in.rule, blockIdx.y);
    int size = in.rule.value_size;
    State of_state = {};
    auto drop_anchor = [&](int segment) {
        float sum = 0;
        beside(of_state, floats_at(work.checkpoints, segment, 0), in.rule,
               [&](float gradient, float value) { sum += gradient * value; });
        sum = lanes_reduce<WARP>(sum, Sum());
        if (threadIdx.x % WARP == 0 && warp_col() < size)
            *floats_at(work.anchors, segment, blockIdx.y * warps_of_head(in.rule) + warp_col() / WARP_COLS) = sum;
    };
    auto step = [&](auto &fetched, int chunk) {
        auto &[queries, keys] = fetched.along;
        auto &[reach, solve] = fetched.squares;
        Slab of_writes = scaled(product<true>(of_state, keys), fetched.decays.until_end), of_reads = fetched.slab(0);
        add_product<false>(of_writes, of_reads, reach);
        Slab of_values = product<false>(of_writes, solve);
        fetched.decay(of_state);
        add_product<false>(of_state, scaled(of_reads, fetched.decays.since_start), queries);
        add_product<false>(of_state, negated(scaled(of_values, fetched.decays.since_start)), keys);
        store_slab<Backward>(head.values, chunk, of_values);
        store_slab(head_of(work.reads, size), chunk, of_values);
        if (chunk && chunk % SEGMENT_CHUNKS == 0)
            drop_anchor(chunk / SEGMENT_CHUNKS - 1);
    };
    walk<Backward, true>({head.queries, head.keys}, {head_of(work.of_reads, size)}, work.squares, work.decays, step);
}

// Both walks, side by side.
static __global__ void __launch_bounds__(WALK_THREADS, 2) of_keys_kernel(DeltaWork work, DeltaInput in) {
    MixedHead head = mixed_head(work.mixed, in.rule, blockIdx.y);
    const Parts along[] = {head_of(work.writes, in.rule.value_size), head_of(work.of_reads, in.rule.value_size),
                           head.values};
    State state = {};
    auto state_step = [&](auto &fetched, int chunk) {
        auto &[writes, of_reads, of_values] = fetched.along;
        auto &[of_reach, of_overlap] = fetched.squares;
        Slab of_queries = scaled(product<true>(state, of_reads), fetched.decays.since_start), keys = fetched.slab(0);
        Slab of_keys = scaled(product<true>(state, of_values), fetched.decays.since_start);
        fetched.decay(state);
        add_product<false>(state, scaled(keys, fetched.decays.until_end), writes);
        add_product<true>(of_queries, keys, of_reach);
        add_product<true>(of_keys, keys, of_overlap);
        store_slab(head_of(work.of_queries, in.rule.key_size), chunk, of_queries);
        store_slab(head_of(work.of_reading_keys, in.rule.key_size), chunk, negated(of_keys));
    };
    auto gradient_step = [&](auto &fetched, int chunk) {
        auto &[writes, of_reads, of_values] = fetched.along;
        auto &[of_reach, of_overlap] = fetched.squares;
        Slab of_keys = scaled(product<true>(state, writes), fetched.decays.until_end);
        Slab queries = fetched.slab(0), minus_keys = negated(fetched.slab(1));
        fetched.decay(state);
        add_product<false>(state, scaled(queries, fetched.decays.since_start), of_reads);
        add_product<false>(state, scaled(minus_keys, fetched.decays.since_start), of_values);
        add_product<false>(of_keys, queries, of_reach);
        add_product<false>(of_keys, minus_keys, of_overlap);
        store_slab(head_of(work.of_writing_keys, in.rule.key_size), chunk, of_keys);
    };
    if (blockIdx.z == 0)
        walk<Backward, false>(along, {head.keys}, work.of_squares, work.decays, state_step);
    else
        walk<Backward, true>(along, {head.queries, head.keys}, work.of_squares, work.decays, gradient_step);
}

template <typename P, int ALONG, int ACROSS> static constexpr size_t shared_bytes() {
    constexpr size_t BYTES = BUFFERS<Fetched<P, ALONG, ACROSS>> * sizeof(Fetched<P, ALONG, ACROSS>);
    static_assert(BYTES <= SHARED_BYTES_LIMIT);
    return BYTES;
}

template <typename P> static Grid grid_of_values(const DeltaRule &rule) {
    return {divide_up(rule.value_size, BLOCK_COLS), WALK_THREADS, shared_bytes<P, 2, 1>(), rule.value_heads};
}

void delta_walk(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state, NumberType type) {
    with_precision(type, [&](auto precision) {
        auto delta_reads = reads_kernel<decltype(precision), false>;
        LAUNCH(gpu, delta_reads, grid_of_values<decltype(precision)>(in.rule), work, in, state);
    });
}

void delta_walk_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    auto delta_reads = reads_kernel<Backward, true>;
    LAUNCH(gpu, delta_reads, grid_of_values<Backward>(in.rule), work, in, (float *)nullptr);
}

void delta_walk_of_values(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    LAUNCH(gpu, of_values_kernel, grid_of_values<Backward>(in.rule), work, in);
}

void delta_walk_of_keys(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    size_t bytes = std::max(shared_bytes<Backward, 3, 1>(), shared_bytes<Backward, 3, 2>());
    Grid grid = {divide_up(in.rule.key_size, BLOCK_COLS), WALK_THREADS, bytes, in.rule.value_heads, 2};
    LAUNCH(gpu, of_keys_kernel, grid, work, in);
}
