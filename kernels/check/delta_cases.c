// The cases of the gated delta rule, in both directions.
#include "kernels/check/trial.h"

typedef enum {
    ORDINARY,
    FORGETFUL, // the decays reach zero
    RETENTIVE, // the decays are near 1, and the strengths low
    MIXED,     // rows that wipe the state lie among rows that keep it
    REPEATED   // the keys are all alike, and the strengths and decays near 1: the worst case of a triangular solve
} Regime;

typedef struct {
    int rows, key_heads, value_heads, key_size, value_size, taps;
    Regime regime;
    int first_calls[3]; // the rows of each forward call but the last
} Shape;

static const Shape shapes[] = {
    {9, 1, 2, 16, 8, 4, ORDINARY, {2}},         {1, 1, 1, 8, 8, 4, ORDINARY, {0}},
    {2, 2, 2, 8, 24, 8, ORDINARY, {1}},         {131, 2, 4, 128, 128, 4, ORDINARY, {65, 1, 2}},
    {77, 1, 3, 40, 72, 1, FORGETFUL, {32}},     {531, 1, 2, 24, 40, 2, RETENTIVE, {0}},
    {259, 3, 3, 72, 16, 8, MIXED, {3, 3, 128}}, {128, 1, 1, 128, 32, 4, REPEATED, {0}},
    {512, 1, 1, 8, 104, 3, ORDINARY, {256}}};

// Values spread evenly around `centre`.
static void recentre(Matrix matrix, float centre, float spread) {
    for (int64_t row = 0; row < matrix.rows; row++)
        for (int64_t col = 0; col < matrix.cols; col++)
            matrix_set(matrix, row, col, centre + spread * matrix_get(matrix, row, col));
}

static Matrix draw_inputs(Trial *trial, const DeltaRule *rule, Shape shape) {
    static const struct {
        float strength, strength_spread, step, step_spread;
    } regimes[] = {[ORDINARY] = {0, 3, -3, 3},
                   [FORGETFUL] = {0, 3, 100, 100},
                   [RETENTIVE] = {-4, 2, -12, 6},
                   [MIXED] = {0, 20, -60, 70},
                   [REPEATED] = {9, 3, -12, 2}};
    Matrix in = trial_host_input(trial, TYPE_F32, shape.rows, delta_in_cols(rule), 1);
    DeltaCols cols = delta_cols(rule, 0);
    recentre(matrix_cols(in, 0, cols.strengths), 0, 2);
    recentre(matrix_cols(in, cols.strengths, rule->value_heads), regimes[shape.regime].strength,
             regimes[shape.regime].strength_spread);
    recentre(matrix_cols(in, cols.steps, rule->value_heads), regimes[shape.regime].step,
             regimes[shape.regime].step_spread);
    recentre(matrix_cols(in, cols.padding, in.cols - cols.padding), NAN, 0);
    if (shape.regime == REPEATED)
        recentre(matrix_cols(in, cols.keys, cols.values - cols.keys), 1, 0.01f);
    return trial_upload_view(trial, in);
}

static DeltaRule draw_rule(Trial *trial, Shape shape) {
    trial_label(trial, "%d rows, %d heads of %d x %d, %d taps, regime %d", shape.rows, shape.value_heads,
                shape.key_size, shape.value_size, shape.taps, shape.regime);
    DeltaRule rule = {.key_heads = shape.key_heads,
                      .value_heads = shape.value_heads,
                      .key_size = shape.key_size,
                      .value_size = shape.value_size,
                      .taps = shape.taps,
                      .norm_epsilon = 1e-4f};
    rule.filter = trial_vector(trial, delta_channels(&rule) * rule.taps);
    rule.decay_log = trial_vector(trial, rule.value_heads);
    rule.decay_bias = trial_vector(trial, rule.value_heads);
    rule.norm_weight = trial_vector(trial, rule.value_size);
    return rule;
}

static void *guarded_work(Trial *trial, const DeltaRule *rule, int64_t rows, bool backward) {
    size_t bytes = trial->device->ops.delta_work_bytes(trial->device, rule, rows, backward);
    return trial_output(trial, TYPE_F32, 1, divide_up(bytes, sizeof(float))).data;
}

// The state is rounded at every row, and a read is a sum that mostly cancels.
#define DELTA_BOUND (5 * F32_BOUND)

// What a GPU may add, whose tensor cores take operands with this step. Keys that are nearly alike magnify it most.
static double operand_bound(const Trial *trial, Shape shape, double epsilon) {
    return trial->device->is_gpu ? (shape.regime == REPEATED ? 64 : 16) * epsilon : 0;
}

bool delta_case(Trial *trial, int number) {
    PICK_CASE(shapes, number);
    DeltaRule rule = draw_rule(trial, c);
    Matrix in = draw_inputs(trial, &rule, c), state = trial_output(trial, TYPE_F32, 1, delta_state_floats(&rule));
    Matrix out = trial_output(trial, trial->type, c.rows, c.value_heads * c.value_size);
    Delta call = {.rule = &rule, .state = state.data, .work = guarded_work(trial, &rule, c.rows, false)};
    for (size_t i = 0; call.start < c.rows; i++) {
        int64_t rows = i < G_N_ELEMENTS(c.first_calls) && c.first_calls[i] ? c.first_calls[i] : c.rows - call.start;
        call.in = matrix_rows(in, call.start, rows);
        call.out = matrix_rows(out, call.start, rows);
        trial->device->ops.delta(trial->device, &call);
        call.start += rows;
    }
    double bound = DELTA_BOUND + (trial->type == TYPE_F32 ? 0 : operand_bound(trial, c, type_epsilon(trial->type)));
    // A small read is made of large terms, so a rounded one is measured against all rows.
    (trial->type == TYPE_F32 ? trial_expect : trial_expect_as_one_row)(trial, out, bound);
    trial_expect(trial, matrix_cols(state, 0, delta_tail_offset(&rule)), bound);
    if (c.taps > 1)
        trial_expect(trial, matrix_cols(state, delta_tail_offset(&rule), state.cols - delta_tail_offset(&rule)), 0);
    return true;
}

bool delta_backward_case(Trial *trial, int number) {
    PICK_CASE(shapes, number);
    if (trial->type != TYPE_F32)
        return false;
    DeltaRule rule = draw_rule(trial, c);
    Delta call = {.in = draw_inputs(trial, &rule, c), .rule = &rule, .work = guarded_work(trial, &rule, c.rows, true)};
    Matrix given = trial_input(trial, TYPE_F32, c.rows, c.value_heads * c.value_size, 1);
    Matrix gradient = trial_output(trial, TYPE_F32, c.rows, call.in.cols);
    trial->device->ops.delta_backward(trial->device, gradient, given, &call);
    // Two such recurrences lie behind a gradient. A GPU's operands are sums of two bf16.
    trial_expect_as_one_row(trial, gradient, 2 * (DELTA_BOUND + operand_bound(trial, c, 0x1p-15)));
    return true;
}
