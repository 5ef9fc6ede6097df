// The gated delta rule in chunks of rows, as the fast devices compute it. For one head and chunk, Q, K and V hold the
// rows' queries, keys and values, S is the state before the chunk, and S' the state after it. A row's `write` is its
// strength times what the state lacks of its value. `*` scales rows, or multiplies value by value.
//
//   since_start[i], until_end[i]: the decay over the rows up to and with i, and over those after i
//   D[i][j]: the decay over the rows after j up to and with i; 0 above the diagonal. `below` drops the diagonal too
//
//   reach  = D * (Q K^T)
//   solve  = D * ((I + strength * below(K K^T))^-1 diag(strength))
//   writes = solve (V - since_start * (K S))
//   reads  = since_start * (Q S) + reach writes
//   S'     = since_start[last] S + K^T (until_end * writes)
//
// Backwards, where of_X is the gradient of X:
//
//   of_V       = solve^T (until_end * (K of_S') + reach^T of_reads)
//   of_S       = since_start[last] of_S' + Q^T (since_start * of_reads) - K^T (since_start * of_V)
//   of_reach   = below(D * (of_reads writes^T))
//   of_overlap = below(D * (of_V writes^T))
//   of_Q         = since_start * (of_reads S^T) + of_reach K
//   of_reading_K = -(since_start * (of_V S^T) + of_overlap K)
//   of_writing_K = until_end * (writes of_S'^T) + of_reach^T Q - of_overlap^T K
//
// The last three leave out what a row reads of its own write. That adds `own` K to of_Q, and `own` Q to of_K, where
// own = of_read . write. A row takes q . of_q + k . of_reading_k from earlier rows, and gives k . of_writing_k to later
// ones; its log-decay's gradient is the next row's plus the first less the second, and at a chunk's start, S . of_S.
#pragma once

#include "kernels/math/delta.h"

// Rows before the call's come from the state's `tail`, which is NULL at a sequence's start. NULL stands for zeros.
SHARED_INLINE const float *delta_input_row(Matrix in, const DeltaRule *rule, const float *tail, int64_t row) {
    if (row >= 0) // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): a matrix with rows has data
        return row < in.rows ? (const float *)in.data + row * in.stride : NULL;
    return tail ? tail + (rule->taps - 1 + row) * delta_channels(rule) : NULL;
}

// The gradient of a strength's input. `given` is k . of_writing_k + own (q . k), which is write . of_write.
SHARED_INLINE float delta_strength_gradient(float input, float given) {
    return given * activation_apply(ACTIVATION_SIGMOID, -input);
}
