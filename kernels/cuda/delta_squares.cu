// What a chunk's rows need of each other, which does not depend on the state. One warp takes one chunk of one head.
#include "kernels/cuda/delta_tile.cuh"

template <typename P, int TILES> struct SquaresShared {
    ChunkTile<P, DELTA_SIZE_MAX> tiles[TILES]; // the first two are each multiplied by the last
    float dots[2][CHUNK_ROWS][CHUNK_ROWS], log_decays[CHUNK_ROWS], strengths[CHUNK_ROWS];
};

template <typename P, int TILES> static __device__ __forceinline__ void fill_dots(SquaresShared<P, TILES> &shared) {
    UNROLLED
    for (int square = 0; square < 2; square++) {
        Sums<CHUNK_ROWS, CHUNK_ROWS> dots = {};
        UNROLLED
        for (int size = P::PARTS - 1; size >= 0; size--) {
            UNROLLED
            for (int part = 0; part <= size; part++)
                multiply_transposed<P::TYPE>(dots, shared.tiles[square].parts[part],
                                             shared.tiles[TILES - 1].parts[size - part]);
        }
        for_values(dots, [&](int i, int j) { shared.dots[square][dots.row(i)][dots.col(j)] = dots.at(i, j); });
    }
}

// One column of `solve` without its decays, by forward substitution.
static __device__ __forceinline__ void solve(float (&column)[CHUNK_ROWS], int col,
                                             const float (&overlaps)[CHUNK_ROWS][CHUNK_ROWS], const float *strengths) {
    UNROLLED
    for (int row = 0; row < CHUNK_ROWS; row++) {
        float sum = row == col;
        UNROLLED
        for (int earlier = 0; earlier < row; earlier++)
            sum -= overlaps[row][earlier] * column[earlier];
        column[row] = strengths[row] * sum;
    }
}

template <typename P, bool GRADIENTS> using SharedOfKernel = SquaresShared<P, GRADIENTS ? 3 : 2>;

template <typename P, bool GRADIENTS> static __global__ void squares_kernel(DeltaWork work, DeltaInput in) {
    auto &shared = *shared_memory<SharedOfKernel<P, GRADIENTS>>();
    int chunk = blockIdx.x / in.rule.value_heads, head = blockIdx.x % in.rule.value_heads;
    int square = threadIdx.x / CHUNK_ROWS, col = threadIdx.x % CHUNK_ROWS, first_row = chunk * CHUNK_ROWS;
    MixedHead mixed = mixed_head(work.mixed, in.rule, head);
    if constexpr (GRADIENTS) {
        int size = in.rule.value_size;
        shared.tiles[0].fetch(parts_cols(work.of_reads, head * size, size), chunk);
        shared.tiles[1].fetch(mixed.values, chunk);
        shared.tiles[2].fetch(parts_cols(work.writes, head * size, size), chunk);
    } else {
        shared.tiles[0].fetch(mixed.queries, chunk);
        shared.tiles[1].fetch(mixed.keys, chunk);
    }
    // A row past the end leaves the state as it is.
    DeltaCols cols = delta_cols(&in.rule, head);
    bool inside = first_row + col < in.rows;
    float input = inside ? *floats_at(in, first_row + col, square ? cols.strengths : cols.steps) : 0;
    if (square)
        shared.strengths[col] = inside ? activation_apply(ACTIVATION_SIGMOID, input) : 0;
    else
        shared.log_decays[col] = inside ? delta_log_decay(&in.rule, head, input) : 0;
    wait_for_copies();
    __syncthreads();
    fill_dots(shared);
    __syncthreads();

    float column[CHUNK_ROWS];
    UNROLLED
    for (int row = 0; row < CHUNK_ROWS; row++)
        column[row] = shared.dots[square][row][col];
    if (!GRADIENTS && square)
        solve(column, col, shared.dots[1], shared.strengths);
    // Summed from the column's own row on: a difference of two running sums would lose small decays after a large one.
    float before = 0, after = 0;
    UNROLLED
    for (int row = 0; row < CHUNK_ROWS; row++) {
        before += row <= col ? shared.log_decays[row] : 0;
        after += row <= col ? 0 : shared.log_decays[row];
        column[row] = row >= col + GRADIENTS ? column[row] * expf(after) : 0;
    }
    Squares squares = GRADIENTS ? work.of_squares : work.squares;
    Parts out = squares.first;
    out.data = square ? squares.second.data : out.data;
    UNROLLED
    for (int row = 0; row < CHUNK_ROWS; row += 2)
        store_two_rows<P>(out, first_row + row, head * CHUNK_ROWS + col, column[row], column[row + 1]);
    if constexpr (!GRADIENTS) {
        ChunkDecays &decays = reinterpret_cast<ChunkDecays *>(floats_at(work.decays, chunk, 0))[head];
        (square ? decays.until_end : decays.since_start)[col] = expf(square ? after : before);
    }
}

template <typename P, bool GRADIENTS> static void launch(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    auto delta_squares = squares_kernel<P, GRADIENTS>;
    Grid grid = {work.decays.rows * in.rule.value_heads, WARP, sizeof(SharedOfKernel<P, GRADIENTS>)};
    LAUNCH(gpu, delta_squares, grid, work, in);
}

void delta_squares(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, NumberType type) {
    with_precision(type, [&](auto precision) { launch<decltype(precision), false>(gpu, work, in); });
}

void delta_squares_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    launch<BackwardPrecision, false>(gpu, work, in);
}

void delta_squares_backward(Gpu &gpu, const DeltaWork &work, const DeltaInput &in) {
    launch<BackwardPrecision, true>(gpu, work, in);
}
