// The cases of each backward op, with its bound.
#include "kernels/check/trial.h"
#include "kernels/cpu/cpu.h"

static bool transpose_case(Trial *trial, int number) {
    static const struct {
        int rows, inputs, outputs;
        bool narrow_out, accumulate;
    } cases[] = {{9, 72, 56, false, true},
                 {133, 584, 200, false, false},
                 {37, 264, 1000, true, false},
                 {1, 8, 8, false, false},
                 {133, 200, 584, false, false} /* the shape of a matmul case, whose plan must not be reused */};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d x %d", c.rows, c.outputs, c.inputs);
    Device *device = trial->device;
    Matrix host = trial_host_input(trial, TYPE_BF16, c.outputs, c.inputs, 0.1f);
    Matrix in = trial_input(trial, trial->type, c.rows, c.outputs, 2);
    Matrix out = c.accumulate ? trial_input(trial, TYPE_F32, c.rows, c.inputs, 1)
                              : trial_output(trial, c.narrow_out ? trial->type : TYPE_F32, c.rows, c.inputs);
    Weights weights = device->ops.pack(device, &host, 1, trial->type);
    Weights transposed = weights.data ? device->ops.transpose(device, &weights) : weights;
    if (transposed.data)
        device->ops.matmul(device, out, in, &transposed, NULL, c.accumulate);
    trial_expect(trial, out, F32_BOUND);
    device->ops.release(device, transposed.is_view ? NULL : transposed.data);
    device->ops.release(device, weights.data);
    return true;
}

static bool probe_case(Trial *trial, int number) {
    static const struct {
        int rows, vocabulary;
        float spread;
    } cases[] = {{3, 150, 4}, {21, 5003, 12}, {2, 50280, 60}, {40, 5, 1}, {1, 262144, 20}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d", c.rows, c.vocabulary);
    Matrix logits = trial_input(trial, TYPE_F32, c.rows, c.vocabulary, c.spread);
    Matrix out = trial_output(trial, trial->type, c.rows, round_up(c.vocabulary, 8));
    trial->device->ops.probe(trial->device, out, logits, (const uint32_t *)trial_vector(trial, c.rows), 64);
    // A few large values carry a row, so its root mean square is far below them.
    trial_expect(trial, out, 3 * F32_BOUND);
    return true;
}

static bool norm_backward_case(Trial *trial, int number) {
    static const struct {
        int rows, cols;
        bool centred, accumulate;
        float spread;
    } cases[] = {
        {3, 72, true, true, 3}, {67, 576, false, true, 3}, {2, 8200, true, false, 1}, {35, 8, false, false, 1e-3f}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%d x %d", c.rows, c.cols);
    Norm norm = {.weight = trial_vector(trial, c.cols), .epsilon = 1e-5f, .centred = c.centred};
    Matrix in = trial_input(trial, TYPE_F32, c.rows, c.cols, c.spread);
    Matrix given = trial_input(trial, TYPE_F32, c.rows, c.cols, 1);
    Matrix out = c.accumulate ? trial_input(trial, TYPE_F32, c.rows, c.cols, 0.2f) : given;
    trial->device->ops.norm_backward(trial->device, out, given, in, &norm, c.accumulate);
    trial_expect(trial, out, F32_BOUND);
    return true;
}

static bool attention_backward_case(Trial *trial, int number) {
    static const struct {
        int rows, heads, kv_heads, head_size, recent, window;
    } cases[] = {{21, 2, 1, 32, 5, 0},   {229, 6, 2, 64, 32, 0},   {131, 4, 1, 128, 0, 0}, {210, 2, 2, 40, 9, 70},
                 {66, 2, 2, 80, 7, 5},   {35, 2, 1, 96, 200, 0},   {70, 1, 1, 192, 1, 0},  {67, 2, 1, 256, 32, 0},
                 {1250, 1, 1, 8, 16, 0}, {400, 2, 1, 16, 130, 290}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows, head size %d, recent %d, window %d", c.rows, c.head_size, c.recent, c.window);
    // Both devices start from the plain forward pass.
    Attention call = {.queries = trial_host_input(trial, trial->type, c.rows, c.heads * c.head_size, 2),
                      .head_size = c.head_size,
                      .recent = c.recent,
                      .window = c.window,
                      .scale = 1 / sqrtf((float)c.head_size)};
    call.keys = call.recent_keys = trial_host_input(trial, trial->type, c.rows, c.kv_heads * c.head_size, 2);
    call.values = call.recent_values = trial_host_input(trial, trial->type, c.rows, call.keys.cols, 2);
    call.out = trial_host_input(trial, trial->type, c.rows, call.queries.cols, 0);
    Matrix log_sum_exp = trial_host_input(trial, TYPE_F32, 1, c.rows * c.heads, 0);
    call.log_sum_exp = log_sum_exp.data;
    Device *plain = cpu_open(NULL);
    plain->ops.attention(plain, &call);
    plain->ops.close(plain);
    call.queries = trial_upload_view(trial, call.queries);
    call.keys = call.recent_keys = trial_upload_view(trial, call.keys);
    call.values = call.recent_values = trial_upload_view(trial, call.values);
    call.out = trial_upload_view(trial, call.out);
    call.log_sum_exp = trial_upload_view(trial, log_sum_exp).data;

    AttentionGradients gradients = {.out = trial_input(trial, trial->type, c.rows, call.out.cols, 1)};
    Matrix *results[] = {&gradients.queries, &gradients.keys, &gradients.values, &gradients.far_keys,
                         &gradients.far_values};
    for (size_t i = 0; i < G_N_ELEMENTS(results); i++)
        *results[i] = trial_output(trial, TYPE_F32, c.rows, i ? call.keys.cols : call.queries.cols);
    trial->device->ops.attention_backward(trial->device, &call, &gradients);
    // Weights and their gradients are operands too, and the first keys' gradients are many times the mean.
    for (size_t i = 0; i < G_N_ELEMENTS(results); i++)
        trial_expect_as_one_row(trial, *results[i], 5 * F32_BOUND + 8 * type_epsilon(trial->type));
    return true;
}

const OpCases backward_cases[] = {{"transpose", transpose_case},
                                  {"probe", probe_case},
                                  {"norm_backward", norm_backward_case},
                                  {"activate_backward", activate_backward_case},
                                  {"attention_backward", attention_backward_case},
                                  {"delta_backward", delta_backward_case},
                                  {"route_backward", route_backward_case},
                                  {NULL, NULL}};
