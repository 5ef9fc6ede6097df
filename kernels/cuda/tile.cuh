// Tensor-core products of tiles: 16-bit operands in shared memory, and one warp's f32 sums in registers.
#pragma once

#include "kernels/cuda/rows.cuh"

// A chunk is the 16 bytes that one cp.async copies, and one row of a matrix to ldmatrix.
constexpr int CHUNK = 8;

// COLS is a multiple of 16. Rows are an odd number of chunks apart, so that any 8 in a run lie in different banks.
template <int COLS> struct TileRow {
    uint16_t values[COLS + CHUNK];
};

// A [ROWS, COLS] matrix over a warp's registers, in pieces of 16 x 8. The four lanes that share a row are neighbours.
template <int ROWS, int COLS> struct Sums {
    static constexpr int OWN_ROWS = ROWS / 8, OWN_COLS = COLS / 4, ROW_LANES = 4;
    float pieces[ROWS / 16][COLS / 8][4];

    // This lane's value number j of its row number i, and where in the matrix that lies.
    __device__ float &at(int i, int j) {
        return pieces[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
    static __device__ int row(int i) {
        return i * 8 + threadIdx.x % WARP / ROW_LANES;
    }
    static __device__ int col(int j) {
        return j / 2 * 8 + j % 2 + threadIdx.x % ROW_LANES * 2;
    }

    // Rounds the 16 x 16 values from there on. Two pieces side by side already lie as a left operand must.
    template <NumberType TYPE>
    __device__ __forceinline__ void as_operand(uint32_t (&to)[4], int first_row, int first_col) const {
        UNROLLED
        for (int quarter = 0; quarter < 4; quarter++) {
            const float *pair = &pieces[first_row / 16][first_col / 8 + quarter / 2][quarter % 2 * 2];
            to[quarter] = round_pair<TYPE>(pair[0], pair[1]);
        }
    }
};

// The scores are a tile at (first_row, first_col). Sets to -inf those of each row that lie outside the columns from
// reach.first_met(row) to reach.last_met(row), neither of which falls from row to row.
template <int ROWS, int COLS, typename Reach>
__device__ __forceinline__ void mask(Sums<ROWS, COLS> &scores, const Reach &reach, int first_row, int first_col) {
    if (first_col >= reach.first_met(first_row + ROWS - 1) && first_col + COLS - 1 <= reach.last_met(first_row))
        return;
    UNROLLED
    for (int i = 0; i < scores.OWN_ROWS; i++) {
        int row = first_row + scores.row(i), own_col = first_col + scores.col(0);
        int low = reach.first_met(row) - own_col, high = reach.last_met(row) - own_col;
        UNROLLED
        for (int j = 0; j < scores.OWN_COLS; j++) {
            int offset = scores.col(j) - scores.col(0); // a constant
            if (offset < low || offset > high)
                scores.at(i, j) = -INFINITY;
        }
    }
}

// Calls visit(chunk of the tile, chunk of the matrix, whether the matrix has it) for ROWS rows from `first_row` on.
// Eight of the THREADS threads share a row: 128 bytes in a run. A pointer that walks takes fewer registers than offsets
// do.
template <int THREADS, int ROWS, int COLS, typename Visit>
__device__ __forceinline__ void for_chunks(TileRow<COLS> *tile, Matrix matrix, int first_row, Visit visit) {
    constexpr int LANES = 8, ROW_STEP = THREADS / LANES;
    static_assert(ROWS % ROW_STEP == 0);
    int own_row = threadIdx.x % THREADS / LANES, own_col = threadIdx.x % LANES * CHUNK;
    uint16_t *chunk = (uint16_t *)matrix.data + (first_row + own_row) * matrix.stride + own_col;
    UNROLLED
    for (int row = 0; row < ROWS; row += ROW_STEP, chunk += ROW_STEP * matrix.stride) {
        bool has_row = (unsigned)(first_row + own_row + row) < (unsigned)matrix.rows;
        UNROLLED
        for (int col = 0; col < COLS; col += LANES * CHUNK)
            if (own_col + col < COLS)
                visit(&tile[own_row + row].values[own_col + col], chunk + col,
                      has_row && own_col + col < (int)matrix.cols);
    }
}

// The block starts to copy ROWS rows from `first_row` on. What lies outside `from`, on any side, becomes zero.
template <int THREADS, int ROWS, int COLS>
__device__ __forceinline__ void tile_load_async(TileRow<COLS> (&tile)[ROWS], Matrix from, int first_row) {
    for_chunks<THREADS, ROWS>(tile, from, first_row, [](void *shared, const void *global, bool inside) {
        copy_async(shared, global, inside);
    });
}

// sums += a b, or a b^T. get_left(to, row, k) gives 16 x 16 values of `a`.
template <NumberType TYPE, int DEPTH, bool TRANSPOSED, int ROWS, int COLS, typename Row, typename GetLeft>
__device__ __forceinline__ void multiply_pieces(Sums<ROWS, COLS> &sums, GetLeft get_left, const Row *b) {
    int lane = threadIdx.x % WARP;
    UNROLLED
    for (int k = 0; k < DEPTH; k += 16) {
        uint32_t left[ROWS / 16][4], right[4];
        UNROLLED
        for (int m = 0; m < ROWS / 16; m++)
            get_left(left[m], m * 16, k);
        UNROLLED
        for (int n = 0; n < COLS / 8; n += 2) {
            if constexpr (TRANSPOSED)
                load_matrices<false>(right, &b[n * 8 + lane / 16 * 8 + lane % 8].values[k + lane / 8 % 2 * 8]);
            else
                load_matrices<true>(right, &b[k + lane % 16].values[n * 8 + lane / 16 * 8]);
            UNROLLED
            for (int m = 0; m < ROWS / 16; m++) {
                multiply_add<TYPE>(sums.pieces[m][n], left[m], right[0], right[1]);
                multiply_add<TYPE>(sums.pieces[m][n + 1], left[m], right[2], right[3]);
            }
        }
    }
}

template <int DEPTH> struct LeftOfTile {
    const TileRow<DEPTH> *tile;

    __device__ __forceinline__ void operator()(uint32_t (&to)[4], int row, int k) const {
        int lane = threadIdx.x % WARP;
        load_matrices<false>(to, &tile[row + lane % 16].values[k + lane / 16 * 8]);
    }
};

// sums += a b^T
template <NumberType TYPE, int ROWS, int COLS, int DEPTH>
__device__ __forceinline__ void multiply_transposed(Sums<ROWS, COLS> &sums, const TileRow<DEPTH> *a,
                                                    const TileRow<DEPTH> *b) {
    multiply_pieces<TYPE, DEPTH, true>(sums, LeftOfTile<DEPTH>{a}, b);
}

// sums += a b
template <NumberType TYPE, int ROWS, int COLS, int DEPTH>
__device__ __forceinline__ void multiply(Sums<ROWS, COLS> &sums, const TileRow<DEPTH> *a, const TileRow<COLS> *b) {
    multiply_pieces<TYPE, DEPTH, false>(sums, LeftOfTile<DEPTH>{a}, b);
}

// The same, with `a` rounded to TYPE.
template <NumberType TYPE, int ROWS, int COLS, int DEPTH>
__device__ __forceinline__ void multiply(Sums<ROWS, COLS> &sums, const Sums<ROWS, DEPTH> &a, const TileRow<COLS> *b) {
    auto round = [&](uint32_t (&to)[4], int row, int k) { a.template as_operand<TYPE>(to, row, k); };
    multiply_pieces<TYPE, DEPTH, false>(sums, round, b);
}

// Writes what fits into `to` from `first_row` on, in whole chunks, by way of ROWS tile rows that only this warp uses.
template <NumberType TYPE, int ROWS, int COLS>
__device__ __forceinline__ void sums_store(Matrix to, int first_row, Sums<ROWS, COLS> &sums, TileRow<COLS> *own) {
    UNROLLED
    for (int i = 0; i < sums.OWN_ROWS; i++) {
        UNROLLED
        for (int j = 0; j < sums.OWN_COLS; j += 2)
            *(uint32_t *)&own[sums.row(i)].values[sums.col(j)] = round_pair<TYPE>(sums.at(i, j), sums.at(i, j + 1));
    }
    __syncwarp();
    for_chunks<WARP, ROWS>(own, to, first_row, [](const void *shared, void *global, bool inside) {
        if (inside)
            *(uint4 *)global = *(const uint4 *)shared;
    });
}
