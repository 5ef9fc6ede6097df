// The softmax of a lane's rows so far, in base 2. Each of a row's lanes sums only its own columns.
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/tile.cuh"

template <int ROWS, int SIZE> struct Softmax {
    using Mixed = Sums<ROWS, SIZE>;
    Mixed mixed = {};
    float max[Mixed::OWN_ROWS], sum[Mixed::OWN_ROWS] = {};
    float factor[Mixed::OWN_ROWS]; // that `rescale` applies

    __device__ __forceinline__ Softmax() {
        for (float &row_max : max)
            row_max = LOWEST_SCORE;
    }

    // Turns scores into weights. `mixed` must be rescaled before they add to it.
    template <int KEYS> __device__ __forceinline__ void weigh(Sums<ROWS, KEYS> &scores, float scale) {
        UNROLLED
        for (int i = 0; i < Mixed::OWN_ROWS; i++) {
            float top = scores.at(i, 0);
            UNROLLED
            for (int j = 1; j < scores.OWN_COLS; j++)
                top = fmaxf(top, scores.at(i, j));
            top = fmaxf(max[i], lanes_reduce<Mixed::ROW_LANES>(top, Max()) * scale);
            factor[i] = fast_exp2(max[i] - top);
            max[i] = top;
            sum[i] *= factor[i];
            UNROLLED
            for (int j = 0; j < scores.OWN_COLS; j++)
                sum[i] += scores.at(i, j) = fast_exp2(scores.at(i, j) * scale - top);
        }
    }

    __device__ __forceinline__ void rescale() {
        UNROLLED
        for (int i = 0; i < Mixed::OWN_ROWS; i++) {
            UNROLLED
            for (int j = 0; j < Mixed::OWN_COLS; j++)
                mixed.at(i, j) *= factor[i];
        }
    }

    // Completes `mixed`, which is the block's rows from `first_row` on, and stores their log-sum-exp.
    __device__ __forceinline__ void finish(const Attention &call, const QueryBlock &block, int first_row) {
        UNROLLED
        for (int i = 0; i < Mixed::OWN_ROWS; i++) {
            float total = lanes_reduce<Mixed::ROW_LANES>(sum[i], Sum());
            factor[i] = __fdividef(1, total);
            if (mixed.col(0) == 0)
                block.store_log_sum_exp(call, first_row + mixed.row(i), (max[i] + log2f(total)) * (1 / LOG2_E));
        }
        rescale();
    }
};
