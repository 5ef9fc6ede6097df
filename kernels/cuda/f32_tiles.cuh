// Scores in f32 from tiles in shared memory. Eight lanes share a query, and score different keys of a tile.
#pragma once

#include "kernels/cuda/rows.cuh"

constexpr int TILE_ROWS = 32, QUERY_LANES = 8, F32_THREADS = TILE_ROWS * QUERY_LANES;
constexpr int OWN_KEYS = TILE_ROWS / QUERY_LANES;
// Rows are an odd number of quads apart, to spread them over the banks.
constexpr int TILE_PADDING = QUAD;

// Rows past the end of `from` become zero.
static __device__ void load_tile(Matrix tile, Matrix from, int first_row) {
    int row = threadIdx.x / QUERY_LANES;
    __syncthreads();
    for (int col = threadIdx.x % QUERY_LANES * QUAD; col < tile.cols; col += QUERY_LANES * QUAD)
        store(tile, row, col, first_row + row < from.rows ? load<QUAD>(from, first_row + row, col) : Floats<QUAD>{});
    __syncthreads();
}

static __device__ __forceinline__ Floats<OWN_KEYS> score_keys(Matrix queries, Matrix keys, int row, int lane) {
    Floats<OWN_KEYS> scores = {};
    for (int col = 0; col < queries.cols; col += QUAD) {
        Floats<QUAD> q = load<QUAD>(queries, row, col);
        UNROLLED
        for (int n = 0; n < OWN_KEYS; n++)
            scores[n] += dot(q, load<QUAD>(keys, lane + n * QUERY_LANES, col));
    }
    return scores;
}
