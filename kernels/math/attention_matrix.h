// One head's attention probabilities, for looking at rather than for mixing values.
#pragma once

#include <math.h>

#include "base/matrix.h"

// Of one query's probabilities: their entropy in nats, the mean of |age| under them, and the one of key row 0.
typedef enum { FIGURE_ENTROPY, FIGURE_DISTANCE, FIGURE_FIRST_KEY, FIGURE_COUNT } HeadFigure;

// Query row r has position start + r; key row p has position p. Every query reads at least one key. The matrices have
// any types, and the arithmetic is f32.
typedef struct {
    Matrix out;           // [queries.rows, keys.rows], of any width and stride; 0 where a key is not read
    float *figures;       // [queries.rows, FIGURE_COUNT], from before the rounding to out's type
    Matrix queries, keys; // a head's columns: a multiple of 8, up to HEAD_SIZE_MAX
    int64_t start;
    bool causal; // keys at ages under 0 are not read
    int window;  // nor those at ages from this on; 0 for no limit
    float scale;
    const float *bias; // [queries.rows + keys.rows - 1], added to the scaled scores; or NULL
} AttentionMatrix;

// A row reads the keys from the first up to the end.
SHARED_INLINE int64_t matrix_first_key(const AttentionMatrix *call, int64_t row) {
    int64_t first = call->start + row + 1 - call->window;
    return call->window && first > 0 ? first : 0;
}

SHARED_INLINE int64_t matrix_key_end(const AttentionMatrix *call, int64_t row) {
    int64_t end = call->start + row + 1;
    return call->causal && end < call->keys.rows ? end : call->keys.rows;
}

// The bias of each key for one row: it depends on their distance alone.
SHARED_INLINE const float *matrix_row_bias(const AttentionMatrix *call, int64_t row) {
    return call->bias + (call->queries.rows - 1 - row);
}

// A key's gap is its score minus the row's highest, and its weight is the exponential of that.
typedef struct {
    float weights, weighted_gaps, weighted_distances, first_weight;
} SoftmaxSums;

SHARED_INLINE void matrix_store_figures(const AttentionMatrix *call, int64_t row, SoftmaxSums sums) {
    float *figures = call->figures + row * FIGURE_COUNT;
    figures[FIGURE_ENTROPY] = logf(sums.weights) - sums.weighted_gaps / sums.weights;
    figures[FIGURE_DISTANCE] = sums.weighted_distances / sums.weights;
    figures[FIGURE_FIRST_KEY] = sums.first_weight / sums.weights;
}
