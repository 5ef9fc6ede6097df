// What the gated delta rule's kernels share. math/delta.h defines the rule. A row's `write` is its strength times what
// the state lacks of its value, and `of_x` is the gradient of x.
#pragma once

#include "kernels/cuda/rows.cuh"

// The input rows, with all that is needed to read them.
struct DeltaInput : Matrix {
    DeltaRule rule;
    int64_t start;
};

// Of one row and value head. The kernels that use the last field say what it holds.
struct alignas(16) RowScalars {
    float decay, strength, query_dot_key, backward_sum;
};

// A block scans SLICE columns of one head's state, and a warp WARP_COLS of them.
constexpr int SLICE = 32, WARP_COLS = 8;

// The log-decays' gradient is a running sum, which starts afresh from an exact anchor after this many rows.
constexpr int SEGMENT = 256;

// All f32. From `writes` on they have no rows in a forward call.
struct DeltaWork {
    Matrix mixed;   // [rows, channels]: queries, keys and values, and later their gradients
    Matrix scalars; // [rows, value_heads] of RowScalars
    Matrix reads;   // [rows, value_heads * value_size], and later their gradient
    Matrix writes;  // the same shape
    // [rows, value_heads * key_size]: the gradients that pass from one row to another, through the state.
    Matrix of_queries, of_reading_keys, of_writing_keys;
    Matrix checkpoints; // [segments - 1, value_heads * key_size * value_size]: the state after each segment
    Matrix anchors;     // [segments - 1, value_heads * value_size / WARP_COLS]: parts of its dot with its gradient
};

__device__ __forceinline__ float *floats_at(Matrix matrix, int64_t row, int64_t col) {
    return (float *)matrix.data + row * matrix.stride + col;
}

__device__ __forceinline__ RowScalars &scalars_at(Matrix scalars, int64_t row, int head) {
    return reinterpret_cast<RowScalars *>(floats_at(scalars, row, 0))[head];
}

// In row-wise kernels a warp holds one vector of a head, a quad to a lane, with zeros past its end.
static_assert(WARP * QUAD == DELTA_SIZE_MAX);

__device__ __forceinline__ int lane_col() {
    return threadIdx.x % WARP * QUAD;
}

__device__ __forceinline__ Floats<QUAD> load_vector(const float *from, int size) {
    return lane_col() < size ? load<QUAD>(from + lane_col()) : Floats<QUAD>{};
}

__device__ __forceinline__ void store_vector(float *to, int size, Floats<QUAD> x) {
    if (lane_col() < size)
        store(to + lane_col(), x);
}

__device__ __forceinline__ float vector_dot(Floats<QUAD> a, Floats<QUAD> b) {
    return lanes_reduce<WARP>(dot(a, b), Sum());
}

// Fills `mixed`. `tail` is the state's, which it moves past these rows, or NULL in a backward call.
void delta_mix(Gpu &gpu, Matrix mixed, const DeltaInput &in, float *tail);
// Overwrites `of_mixed`.
void delta_mix_backward(Gpu &gpu, Matrix in_gradient, Matrix of_mixed, const DeltaInput &in);

// Fills the reads, and in a backward call, which has no `state`, the writes and the checkpoints.
void delta_scan(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state);
// From the reads' gradient: the values' gradient in their place, the three `of_` matrices, and the anchors.
void delta_scan_backward(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
