// What the attention kernels share: which queries a block takes, and which keys they read.
#pragma once

#include "kernels/cuda/rows.cuh"

// A row's maximum starts here. It is finite, so that a tile with none of the row's keys gives no NaN.
constexpr float LOWEST_SCORE = -1e30f;
constexpr float LOG2_E = 1.4426950408889634f;

static inline bool require_attention(Gpu &gpu, const char *op, const Attention &call) {
    bool fits = call.head_size <= HEAD_SIZE_MAX && call.head_size % 8 == 0 && call.scale > 0;
    return gpu_require(gpu, fits, op, "the head size or the scale is out of range");
}

void gpu_attention_f32(Gpu &gpu, const Attention &call);
void gpu_attention_hopper(Gpu &gpu, const Attention &call);
void gpu_attention_backward_f32(Gpu &gpu, const Attention &call, const AttentionGradients &gradients);

// Calls launch(a constant) with the size to which the tensor-core kernels pad a head.
template <int SIZE = 32, typename Launch> void with_padded_size(int head_size, Launch launch) {
    if constexpr (SIZE < HEAD_SIZE_MAX)
        if (head_size > SIZE)
            return with_padded_size<SIZE + (SIZE < 128 ? 32 : 64)>(head_size, launch);
    launch(std::integral_constant<int, SIZE>());
}

// Up to `block_rows` queries of one head.
struct QueryBlock {
    int heads, head, kv_head, first_row, rows;
    int position; // of the first

    // The last rows have the most keys, so they start first; heads that share keys run together. With a dimension of
    // the grid for each index there is no division, and the compiler can keep all this in uniform registers.
    static Grid grid(const Attention &call, int block_rows, int threads, size_t shared_bytes) {
        return {call.queries.cols / call.keys.cols, threads, shared_bytes, call.keys.cols / call.head_size,
                divide_up(call.queries.rows, block_rows)};
    }

    __device__ QueryBlock(const Attention &call, int block_rows) {
        heads = gridDim.x * gridDim.y;
        kv_head = blockIdx.y;
        head = kv_head * gridDim.x + blockIdx.x;
        first_row = (gridDim.z - 1 - blockIdx.z) * block_rows;
        rows = min(block_rows, (int)call.queries.rows - first_row);
        position = (int)call.start + first_row;
    }

    // Its part of the queries or of the output.
    __device__ Matrix part(const Attention &call, Matrix all) const {
        return matrix_cols(matrix_rows(all, first_row, rows), head * call.head_size, call.head_size);
    }

    __device__ void store_log_sum_exp(const Attention &call, int row, float value) const {
        if (call.log_sum_exp && row < rows)
            call.log_sum_exp[(int64_t)(first_row + row) * heads + head] = value;
    }
};

// The keys that a block reads from one pair of matrices. A softmax may take its keys in any order, so the recent band
// and the older one simply follow each other, and only keys near their boundary are visited twice.
struct Band {
    Matrix keys, values; // one head, cut to the rows that some query of the block reads; there may be none
    int lead;            // the age of their row 0 to the block's first query
    int least_age, age_limit;

    __device__ Band(const Attention &call, const QueryBlock &block, bool recent) {
        int window = call.window ? call.window : INT32_MAX;
        least_age = recent ? 0 : call.recent;
        age_limit = recent ? min(call.recent, window) : window;
        int first = max(0, block.position - age_limit + 1);
        int count = least_age < age_limit ? max(0, block.position + block.rows - least_age - first) : 0;
        lead = block.position - first;
        int first_col = block.kv_head * call.head_size;
        keys = matrix_cols(matrix_rows(recent ? call.recent_keys : call.keys, first, count), first_col, call.head_size);
        values = matrix_cols(matrix_rows(recent ? call.recent_values : call.values, first, count), first_col,
                             call.head_size);
    }

    // The band's rows that the block's query `row` reads are those from first_met to last_met.
    __device__ int first_met(int row) const {
        return max(0, lead + row - age_limit + 1);
    }
    __device__ int last_met(int row) const {
        return lead + row - least_age;
    }
};
