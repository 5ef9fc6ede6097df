// The gated delta rule as math/delta.h defines it: one head and one row at a time, in double.
#include <glib.h>

#include "kernels/cpu/plain.h"

// A head's query, key or value.
typedef struct {
    double convolved[DELTA_SIZE_MAX], x[DELTA_SIZE_MAX];
    double length, unit_factor; // x is SiLU(convolved) times both; a value has neither
    int col, size;
} Mixed;

typedef struct {
    Mixed query, key, value;
    double strength, decay;
    double error[DELTA_SIZE_MAX]; // the value, less what the decayed state holds for the key
    double read[DELTA_SIZE_MAX], norm_factor;
} Step;

// Rows before the call's come from the state.
static float input(const Delta *call, int64_t row, int col) {
    if (row >= 0)
        return matrix_get(call->in, row, col);
    const DeltaRule *rule = call->rule;
    return call->start ? call->state[delta_tail_offset(rule) + (rule->taps - 1 + row) * delta_channels(rule) + col] : 0;
}

static Mixed mix(const Delta *call, int64_t row, int col, int size, double length) {
    Mixed mixed = {.length = length, .col = col, .size = size};
    int taps = call->rule->taps;
    double squares = 0;
    for (int i = 0; i < size; i++) {
        for (int tap = 0; tap < taps; tap++)
            mixed.convolved[i] +=
                (double)call->rule->filter[(col + i) * taps + tap] * input(call, row + tap - (taps - 1), col + i);
        mixed.x[i] = activation_apply(ACTIVATION_SILU, mixed.convolved[i]);
        squares += mixed.x[i] * mixed.x[i];
    }
    mixed.unit_factor = delta_unit_factor(squares);
    for (int i = 0; length && i < size; i++)
        mixed.x[i] *= mixed.unit_factor * length;
    return mixed;
}

// Moves `state` past one row.
static Step take_step(double *state, const Delta *call, int64_t row, int head) {
    const DeltaRule *rule = call->rule;
    DeltaCols cols = delta_cols(rule, head);
    int size = rule->value_size;
    Step step = {.query = mix(call, row, cols.queries, rule->key_size, delta_query_length(rule)),
                 .key = mix(call, row, cols.keys, rule->key_size, 1),
                 .value = mix(call, row, cols.values, size, 0),
                 .strength = activation_apply(ACTIVATION_SIGMOID, input(call, row, cols.strengths)),
                 .decay = exp((double)delta_log_decay(rule, head, input(call, row, cols.steps)))};
    double variance = rule->norm_epsilon;
    for (int j = 0; j < size; j++) {
        step.error[j] = step.value.x[j];
        for (int i = 0; i < rule->key_size; i++)
            step.error[j] -= step.key.x[i] * step.decay * state[i * size + j];
        for (int i = 0; i < rule->key_size; i++) {
            state[i * size + j] = step.decay * state[i * size + j] + step.key.x[i] * step.strength * step.error[j];
            step.read[j] += step.query.x[i] * state[i * size + j];
        }
        variance += step.read[j] * step.read[j] / size;
    }
    step.norm_factor = 1 / sqrt(variance);
    return step;
}

static void delta([[maybe_unused]] Device *device, const Delta *call) {
    const DeltaRule *rule = call->rule;
    int count = rule->key_size * rule->value_size, channels = delta_channels(rule);
    g_autofree double *state = g_new0(double, count);
    for (int head = 0; head < rule->value_heads; head++) {
        for (int i = 0; i < count; i++)
            state[i] = call->start ? call->state[head * count + i] : 0;
        for (int64_t row = 0; row < call->in.rows; row++) {
            Step step = take_step(state, call, row, head);
            for (int j = 0; j < rule->value_size; j++)
                matrix_set(call->out, row, head * rule->value_size + j,
                           step.read[j] * step.norm_factor * rule->norm_weight[j] *
                               activation_apply(ACTIVATION_SILU, input(call, row, delta_cols(rule, head).gates + j)));
        }
        for (int i = 0; i < count; i++)
            call->state[head * count + i] = state[i];
    }
    float *tail = call->state + delta_tail_offset(rule);
    for (int64_t row = call->in.rows - (rule->taps - 1); row < call->in.rows; row++)
        for (int col = 0; col < channels; col++)
            *tail++ = input(call, row, col);
}

// Adds to `sums`, which is [rows, in.cols].
static void mix_backward(double *sums, const Delta *call, int64_t row, const Mixed *mixed, const double *gradient) {
    int taps = call->rule->taps;
    double along = 0, length = mixed->length;
    for (int i = 0; i < mixed->size; i++)
        along += gradient[i] * mixed->x[i];
    for (int i = 0; i < mixed->size; i++) {
        double sum = length ? mixed->unit_factor * (gradient[i] * length - mixed->x[i] * along / length) : gradient[i];
        sum *= activation_slope(ACTIVATION_SILU, mixed->convolved[i]);
        for (int age = 0; age < taps && age <= row; age++)
            sums[(row - age) * call->in.cols + mixed->col + i] +=
                sum * call->rule->filter[(mixed->col + i) * taps + taps - 1 - age];
    }
}

// Turns the output's gradient into the read's, and gives the gates'.
static void gate_backward(double *of_read, double *of_gates, const float *given, const float *gates, const Step *step,
                          const DeltaRule *rule) {
    double along = 0;
    for (int j = 0; j < rule->value_size; j++) {
        double weighted = (double)given[j] * rule->norm_weight[j], normed = step->read[j] * step->norm_factor;
        of_gates[j] = weighted * normed * activation_slope(ACTIVATION_SILU, gates[j]);
        of_read[j] = weighted * activation_apply(ACTIVATION_SILU, gates[j]);
        along += of_read[j] * normed / rule->value_size;
    }
    for (int j = 0; j < rule->value_size; j++)
        of_read[j] = (of_read[j] - step->read[j] * step->norm_factor * along) * step->norm_factor;
}

// Moves `of_state` back past one row, at which the state was `before`.
static void step_backward(double *sums, double *of_state, const double *before, Matrix out_gradient, const Delta *call,
                          int64_t row, int head) {
    const DeltaRule *rule = call->rule;
    DeltaCols cols = delta_cols(rule, head);
    int size = rule->value_size;
    g_autofree double *after = g_memdup2(before, sizeof *before * rule->key_size * size);
    Step step = take_step(after, call, row, head);
    double *of_row = sums + row * call->in.cols, of_strength = 0, of_log_decay = 0;
    double of_read[DELTA_SIZE_MAX] = {0}, of_query[DELTA_SIZE_MAX] = {0}, of_key[DELTA_SIZE_MAX] = {0},
           of_value[DELTA_SIZE_MAX] = {0};
    gate_backward(of_read, of_row + cols.gates, matrix_at(out_gradient, row, head * size),
                  matrix_at(call->in, row, cols.gates), &step, rule);
    for (int j = 0; j < size; j++) {
        double of_write = 0;
        for (int i = 0; i < rule->key_size; i++) {
            of_state[i * size + j] += step.query.x[i] * of_read[j];
            of_query[i] += after[i * size + j] * of_read[j];
            of_write += step.key.x[i] * of_state[i * size + j];
        }
        of_strength += of_write * step.error[j];
        of_value[j] = of_write * step.strength;
        for (int i = 0; i < rule->key_size; i++) {
            double decayed = step.decay * before[i * size + j], *gradient = &of_state[i * size + j];
            of_key[i] += *gradient * step.strength * step.error[j] - decayed * of_value[j];
            *gradient -= step.key.x[i] * of_value[j];
            of_log_decay += *gradient * decayed;
            *gradient *= step.decay;
        }
    }
    of_row[cols.strengths] = of_strength * activation_slope(ACTIVATION_SIGMOID, input(call, row, cols.strengths));
    of_row[cols.steps] = delta_step_gradient(rule, head, input(call, row, cols.steps), of_log_decay);
    mix_backward(sums, call, row, &step.query, of_query);
    mix_backward(sums, call, row, &step.key, of_key);
    mix_backward(sums, call, row, &step.value, of_value);
}

static void delta_backward([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient,
                           const Delta *call) {
    int64_t rows = call->in.rows, count = call->rule->key_size * call->rule->value_size;
    g_autofree double *sums = g_new0(double, (rows * call->in.cols));
    g_autofree double *states = g_new0(double, (rows * count)); // before each row
    for (int head = 0; head < call->rule->value_heads; head++) {
        g_autofree double *of_state = g_new0(double, count);
        for (int64_t row = 1; row < rows; row++)
            take_step(memcpy(states + row * count, states + (row - 1) * count, count * sizeof *states), call, row - 1,
                      head);
        for (int64_t row = rows - 1; row >= 0; row--)
            step_backward(sums, of_state, states + row * count, out_gradient, call, row, head);
    }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < call->in.cols; col++)
            matrix_set(in_gradient, row, col, sums[row * call->in.cols + col]);
}

static size_t no_work_bytes([[maybe_unused]] Device *device, [[maybe_unused]] const DeltaRule *rule,
                            [[maybe_unused]] int64_t rows, [[maybe_unused]] bool backward) {
    return 0;
}

void plain_install_delta(Ops *ops) {
    ops->delta_work_bytes = no_work_bytes;
    ops->delta = delta;
    ops->delta_backward = delta_backward;
}
