// The gated delta rule of Qwen3.5's linear attention. For each value head, with a state S [key_size, value_size]:
//   query, key, value = SiLU(causal convolution of the inputs), the first two scaled to a fixed length
//   S *= exp(log_decay);  S += key (strength * (value - S^T key))^T;  read = S^T query
//   out = RMSNorm(read) * SiLU(gate)
#pragma once

#include "kernels/math/activation.h"

enum { DELTA_SIZE_MAX = 128, DELTA_TAPS_MAX = 8 };

typedef struct {
    int key_heads, value_heads; // the second is a multiple of the first
    int key_size, value_size;   // multiples of 8, up to DELTA_SIZE_MAX
    int taps;                   // of the causal depthwise convolution, 1 to DELTA_TAPS_MAX
    const float *filter;        // [2 * key_heads * key_size + value_heads * value_size, taps], as conv1d.weight
    const float *decay_log, *decay_bias; // [value_heads]: A_log, dt_bias
    const float *norm_weight;            // [value_size]
    float norm_epsilon;
} DeltaRule;

// Where the parts of an input row start: in_proj_qkv, then in_proj_z, in_proj_b and in_proj_a.
typedef struct {
    int queries, keys, values, gates, strengths, steps, padding;
} DeltaCols;

// The columns that are convolved: queries, keys and values.
SHARED_INLINE int delta_channels(const DeltaRule *rule) {
    return 2 * rule->key_heads * rule->key_size + rule->value_heads * rule->value_size;
}

// Of one value head. Head 0 gives the start of each part.
SHARED_INLINE DeltaCols delta_cols(const DeltaRule *rule, int head) {
    int keys = rule->key_heads * rule->key_size, values = rule->value_heads * rule->value_size;
    int query = head / (rule->value_heads / rule->key_heads) * rule->key_size, scalars = 2 * keys + 2 * values;
    DeltaCols cols = {query,
                      keys + query,
                      2 * keys + head * rule->value_size,
                      2 * keys + values + head * rule->value_size,
                      scalars + head,
                      scalars + rule->value_heads + head,
                      scalars + 2 * rule->value_heads};
    return cols;
}

SHARED_INLINE int64_t delta_in_cols(const DeltaRule *rule) {
    return round_up(delta_cols(rule, 0).padding, 8);
}

// A state is [value_heads, key_size, value_size], then its tail: the last inputs, [taps - 1, channels].
SHARED_INLINE int64_t delta_tail_offset(const DeltaRule *rule) {
    return (int64_t)rule->value_heads * rule->key_size * rule->value_size;
}

SHARED_INLINE int64_t delta_state_floats(const DeltaRule *rule) {
    return delta_tail_offset(rule) + (int64_t)(rule->taps - 1) * delta_channels(rule);
}

// What makes a unit vector of a query or key whose squares have this sum.
SHARED_INLINE float delta_unit_factor(float squares) {
    return 1 / sqrtf(squares + 1e-6f);
}

// Keys have length 1.
SHARED_INLINE float delta_query_length(const DeltaRule *rule) {
    return 1 / sqrtf((float)rule->key_size);
}

// A softplus of the step. Its floor forgets as thoroughly as any lower value, and keeps sums of it finite.
SHARED_INLINE float delta_log_decay(const DeltaRule *rule, int head, float step) {
    float x = step + rule->decay_bias[head];
    float log_decay = -expf(rule->decay_log[head]) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
    return log_decay < -128 ? -128 : log_decay;
}

// `of_log_decay` is proportional to the decay. Where that vanishes it is only rounding, which the slope would magnify.
SHARED_INLINE float delta_step_gradient(const DeltaRule *rule, int head, float step, float of_log_decay) {
    if (delta_log_decay(rule, head, step) < -20)
        return 0;
    return -of_log_decay * expf(rule->decay_log[head]) *
           activation_apply(ACTIVATION_SIGMOID, step + rule->decay_bias[head]);
}
