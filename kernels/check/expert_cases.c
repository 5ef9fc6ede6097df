// The cases of the ops of a mixture of experts.
#include "kernels/check/trial.h"

// Each is `lowest` or up to `range` - 1 more.
static const int32_t *scattered(Trial *trial, int64_t count, int32_t lowest, int32_t range) {
    g_autofree int32_t *indices = g_new(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        indices[i] = lowest + (int32_t)((i * 7919 + 3) % range);
    return trial_upload(trial, indices, count * sizeof *indices);
}

bool matmul_groups_case(Trial *trial, int number) {
    enum { GROUPS_MAX = 5 };
    static const struct {
        int groups, inputs, outputs;
        int32_t starts[GROUPS_MAX + 1];
        bool transposed, narrow_out;
    } cases[] = {{3, 72, 56, {0, 4, 4, 9}, false, false},
                 {5, 200, 136, {0, 0, 131, 132, 170, 170}, false, true},
                 {4, 136, 264, {0, 17, 17, 150, 160}, true, false},
                 {2, 8, 8, {0, 1, 3}, true, true},
                 {1, 40, 24, {0, 33}, false, false}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d groups of %d x %d%s", c.groups, c.outputs, c.inputs, c.transposed ? ", transposed" : "");
    Device *device = trial->device;
    Matrix parts[2 * GROUPS_MAX];
    for (int i = 0; i < 2 * c.groups; i++)
        parts[i] = trial_host_input(trial, i % 2 ? TYPE_BF16 : TYPE_F32, i % 2 ? c.outputs - 3 : 3, c.inputs, 0.1f);
    Matrix in = trial_input(trial, trial->type, c.starts[c.groups], c.transposed ? c.outputs : c.inputs, 2);
    Matrix out =
        trial_output(trial, c.narrow_out ? trial->type : TYPE_F32, in.rows, c.transposed ? c.inputs : c.outputs);
    Weights packed = device->ops.pack_groups(device, parts, 2 * c.groups, trial->type, c.groups);
    Weights used = c.transposed && packed.data ? device->ops.transpose(device, &packed) : packed;
    if (used.data)
        device->ops.matmul_groups(device, out, in, &used, c.starts);
    trial_expect(trial, out, F32_BOUND);
    if (used.data != packed.data)
        device->ops.release(device, used.data);
    device->ops.release(device, packed.data);
    return true;
}

static bool run_route(Trial *trial, int number, bool backward) {
    static const struct {
        int rows;
        RoutingRule rule;
        float spread;
    } cases[] = {{3, {6, 2, 0, 0, false, false, 1}, 3},     {70, {64, 8, 0, 0, false, true, 1}, 5},
                 {33, {160, 6, 8, 3, false, false, 16}, 4}, {40, {1, 1, 0, 0, true, false, 1}, 9},
                 {9, {12, 3, 4, 2, true, true, 2.5f}, 4},   {5, {8, 3, 0, 0, false, false, 1}, 0}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%d of %d experts", c.rule.chosen, c.rule.experts);
    Device *device = trial->device;
    int slots = c.rows * c.rule.chosen;
    Matrix weights = trial_output(trial, TYPE_F32, 1, slots);
    Route call = {trial_input(trial, TYPE_F32, c.rows, c.rule.experts, c.spread),
                  trial_output(trial, TYPE_F32, 1, slots).data, weights.data, c.rule};
    device->ops.route(device, &call);
    if (backward) {
        Matrix out = trial_output(trial, TYPE_F32, c.rows, round_up(c.rule.experts, 8));
        const float *given = trial_vector(trial, slots);
        device->ops.route_backward(device, out, given, scattered(trial, slots, -1, slots + 1), &call);
        trial_expect_as_one_row(trial, out, F32_BOUND);
        return true;
    }
    g_autofree int32_t *choices = g_new0(int32_t, slots);
    device->ops.download(device, choices, call.choices, slots * sizeof *choices);
    Matrix as_floats = trial_host_input(trial, TYPE_F32, 1, slots, 0);
    for (int i = 0; i < slots; i++)
        matrix_set(as_floats, 0, i, choices[i]);
    trial_expect(trial, trial_upload_view(trial, as_floats), 0);
    trial_expect(trial, weights, F32_BOUND);
    return true;
}

bool route_case(Trial *trial, int number) {
    return run_route(trial, number, false);
}

bool route_backward_case(Trial *trial, int number) {
    return run_route(trial, number, true);
}

bool gather_case(Trial *trial, int number) {
    static const struct {
        int rows, in_rows, cols;
        bool wide_in;
    } cases[] = {{7, 3, 72, false}, {70, 131, 1032, true}, {1, 1, 8, false}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d of %d rows", c.rows, c.in_rows);
    Matrix in = trial_input(trial, c.wide_in ? TYPE_F32 : trial->type, c.in_rows, c.cols, 4);
    Matrix out = trial_output(trial, trial->type, c.rows, c.cols);
    trial->device->ops.gather(trial->device, out, in, scattered(trial, c.rows, 0, c.in_rows));
    trial_expect(trial, out, 0);
    return true;
}

bool add_rows_case(Trial *trial, int number) {
    static const struct {
        int rows, cols, terms, in_rows, first_place;
        bool placed, weighted, accumulate;
    } cases[] = {{5, 72, 2, 6, 2, true, true, true},
                 {70, 520, 8, 100, 300, true, true, false},
                 {33, 1032, 1, 33, 0, false, false, true},
                 {9, 8, 1, 4, 3, true, false, false}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%d x %d, %d terms", c.rows, c.cols, c.terms);
    int slots = c.rows * c.terms;
    RowSum call = {.in = trial_input(trial, TYPE_F32, c.in_rows, c.cols, 2),
                   .terms = c.terms,
                   .first_place = c.first_place,
                   .accumulate = c.accumulate};
    call.out =
        c.accumulate ? trial_input(trial, TYPE_F32, c.rows, c.cols, 1) : trial_output(trial, TYPE_F32, c.rows, c.cols);
    call.places = c.placed ? scattered(trial, slots, -1, slots + 1) : NULL;
    call.weights = c.weighted ? trial_vector(trial, slots) : NULL;
    trial->device->ops.add_rows(trial->device, &call);
    trial_expect(trial, call.out, F32_BOUND);
    return true;
}
