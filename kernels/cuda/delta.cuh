// What the gated delta rule's kernels share. math/delta.h defines the rule, and math/delta_chunks.h its chunked form.
#pragma once

#include "kernels/cuda/rows.cuh"
#include "kernels/math/delta_chunks.h"

// The input rows, with all that is needed to read them.
struct DeltaInput : Matrix {
    DeltaRule rule;
    int64_t start;
};

// Operands of tensor cores: a sum of 16-bit matrices, each of which holds what those before it rounded away. This is
// the first; the others lie below it.
struct Parts : Matrix {};

template <NumberType PART_TYPE, int PART_COUNT> struct Precision {
    static constexpr NumberType TYPE = PART_TYPE;
    static constexpr int PARTS = PART_COUNT;
};

using FullPrecision = Precision<TYPE_BF16, 3>;

// Gradients have no bound on their range, and one bf16 would leave nothing of the log-decays' running sum.
using BackwardPrecision = Precision<TYPE_BF16, 2>;

// Calls use(the precision of a forward call whose output has this type).
template <typename Use> void with_precision(NumberType type, Use use) {
    if (type == TYPE_F32)
        use(FullPrecision());
    else if (type == TYPE_F16)
        use(Precision<TYPE_F16, 1>());
    else
        use(Precision<TYPE_BF16, 1>());
}

// One step of a tensor-core product. Longer chunks would need more arithmetic, and more shared memory than sm_86 has.
constexpr int CHUNK_ROWS = 16;

// A warp walks this many columns of one head's state.
constexpr int WARP_COLS = 16;

// The log-decays' gradient is a running sum, which starts afresh from an exact anchor after this many rows.
constexpr int SEGMENT = 128;

struct ChunkDecays {
    float since_start[CHUNK_ROWS], until_end[CHUNK_ROWS];
};

// A chunk's two matrices, each [rows, value_heads * CHUNK_ROWS]: `reach` and `solve`, or `of_reach` and `of_overlap`.
struct Squares {
    Parts first, second;
};

// A call's work memory as one row, and what lies in it.
struct DeltaWork : Matrix {
    Parts mixed;   // [rows, channels]: queries, keys and values; the values' gradient later takes their place
    Matrix decays; // [chunks, value_heads] of ChunkDecays
    Squares squares;
    Matrix reads; // [rows, value_heads * value_size]

    // These are empty in a forward call.
    Parts writes, of_reads; // shaped as the reads
    Squares of_squares;
    Matrix of_mixed; // shaped as `mixed`; the reads lie in its values until their gradient comes
    Matrix of_queries, of_reading_keys, of_writing_keys; // [rows, value_heads * key_size]
    Matrix differences;                                  // [rows, value_heads]
    Matrix checkpoints; // [segments - 1, value_heads * key_size * value_size]: the state after each segment
    Matrix anchors;     // [segments - 1, value_heads * warps of a head]: terms of its dot product with its gradient
};

SHARED_INLINE Matrix part_of(Parts parts, int part) {
    return matrix_rows(parts, part * parts.rows, parts.rows);
}

SHARED_INLINE Parts parts_cols(Parts parts, int first, int count) {
    return {matrix_cols(parts, first, count)};
}

SHARED_INLINE int warps_of_head(const DeltaRule &rule) {
    return (int)divide_up(rule.value_size, WARP_COLS);
}

// One value head's columns of DeltaWork's `mixed`.
struct MixedHead {
    Parts queries, keys, values;
};

__device__ __forceinline__ MixedHead mixed_head(Parts mixed, const DeltaRule &rule, int head) {
    DeltaCols cols = delta_cols(&rule, head);
    return {parts_cols(mixed, cols.queries, rule.key_size), parts_cols(mixed, cols.keys, rule.key_size),
            parts_cols(mixed, cols.values, rule.value_size)};
}

__device__ __forceinline__ float *floats_at(Matrix matrix, int64_t row, int64_t col) {
    return (float *)matrix.data + row * matrix.stride + col;
}

// Rounds two values to one part, and leaves in them what that lost. A precision of several parts is bf16.
template <NumberType TYPE> __device__ __forceinline__ uint32_t take_part(float &low, float &high) {
    uint32_t pair = round_pair<TYPE>(low, high);
    low -= float_from_bits(pair << 16);
    high -= float_from_bits(pair & 0xFFFF0000);
    return pair;
}

// Two values of one column.
template <typename P> __device__ __forceinline__ void store_two_rows(Parts to, int64_t row, int col, float x, float y) {
    UNROLLED
    for (int part = 0; part < P::PARTS; part++) {
        uint16_t *place = (uint16_t *)to.data + (part * to.rows + row) * to.stride + col;
        uint32_t pair = take_part<P::TYPE>(x, y);
        if (row < to.rows && col < to.cols)
            place[0] = pair;
        if (row + 1 < to.rows && col < to.cols)
            place[to.stride] = pair >> 16;
    }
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

template <typename P> __device__ __forceinline__ Floats<QUAD> load_vector(Parts from, int64_t row) {
    from.type = P::TYPE;
    Floats<QUAD> sum = {};
    UNROLLED
    for (int part = 0; part < P::PARTS; part++) {
        Floats<QUAD> x = lane_col() < from.cols ? load<QUAD>(part_of(from, part), row, lane_col()) : Floats<QUAD>{};
        UNROLLED
        for (int i = 0; i < QUAD; i++)
            sum[i] += x[i];
    }
    return sum;
}

template <typename P> __device__ __forceinline__ void store_vector(Parts to, int64_t row, Floats<QUAD> x) {
    to.type = P::TYPE;
    UNROLLED
    for (int part = 0; part < P::PARTS; part++)
        if (lane_col() < to.cols)
            *(uint2 *)matrix_at(part_of(to, part), row, lane_col()) =
                make_uint2(take_part<P::TYPE>(x[0], x[1]), take_part<P::TYPE>(x[2], x[3]));
}

__device__ __forceinline__ float vector_dot(Floats<QUAD> a, Floats<QUAD> b) {
    return lanes_reduce<WARP>(dot(a, b), Sum());
}

// Each stage of a forward call takes its output's type. The `_again` ones repeat it at the start of a backward call.

// Fills `mixed`, and moves the state's tail past these rows.
void delta_mix(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state, NumberType type);
void delta_mix_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
// Overwrites `of_mixed`.
void delta_mix_backward(Gpu &gpu, Matrix in_gradient, Matrix of_mixed, const DeltaInput &in);

// Fills the decays and the squares.
void delta_squares(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, NumberType type);
void delta_squares_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
void delta_squares_backward(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);

// Fills the reads, and the second also the writes and the checkpoints.
void delta_walk(Gpu &gpu, const DeltaWork &work, const DeltaInput &in, float *state, NumberType type);
void delta_walk_again(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
// From the reads' gradient: the values', in `mixed` and `of_mixed`, and the anchors.
void delta_walk_of_values(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
// From `of_squares`: the gradients of the queries, and of the keys in both their uses.
void delta_walk_of_keys(Gpu &gpu, const DeltaWork &work, const DeltaInput &in);
