#include "kernels/check/trial.h"

static bool run_case(Trial *trial, int number, bool backward) {
    static const struct {
        Activation activation;
        int rows, cols;
        bool gated, wide_in;
        float spread;
    } cases[] = {{ACTIVATION_SILU, 3, 72, true, false, 6},        {ACTIVATION_SILU, 35, 1544, true, true, 120},
                 {ACTIVATION_GELU, 9, 520, false, true, 7},       {ACTIVATION_GELU, 4, 64, true, false, 100},
                 {ACTIVATION_GELU_TANH, 7, 264, false, false, 5}, {ACTIVATION_GELU_TANH, 2, 40, true, true, 100},
                 {ACTIVATION_SIGMOID, 5, 520, true, true, 100},   {ACTIVATION_SIGMOID, 3, 72, false, false, 8},
                 {ACTIVATION_RELU, 6, 200, false, true, 3},       {ACTIVATION_RELU, 3, 72, true, false, 3}};
    PICK_CASE(cases, number);
    trial_label(trial, "activation %d, %d x %d", c.activation, c.rows, c.cols);
    Device *device = trial->device;
    Matrix in = trial_input(trial, c.wide_in ? TYPE_F32 : trial->type, c.rows, c.cols * (1 + c.gated), c.spread);
    Matrix out = trial_output(trial, trial->type, c.rows, backward ? in.cols : c.cols);
    if (backward)
        device->ops.activate_backward(device, out, trial_input(trial, in.type, c.rows, c.cols, 1), in, c.activation);
    else
        device->ops.activate(device, out, in, c.activation);
    trial_expect(trial, out, F32_BOUND);
    return true;
}

bool activate_case(Trial *trial, int number) {
    return run_case(trial, number, false);
}

bool activate_backward_case(Trial *trial, int number) {
    return run_case(trial, number, true);
}

bool clip_case(Trial *trial, int number) {
    static const struct {
        int rows, cols;
        bool backward, in_place;
    } cases[] = {{3, 72, false, false}, {35, 1544, true, false}, {70, 264, false, true}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%d x %d", c.rows, c.cols);
    Matrix in = trial_input(trial, TYPE_F32, c.rows, c.cols, 12);
    Matrix out = c.in_place ? in : trial_input(trial, TYPE_F32, c.rows, c.cols, 1);
    trial->device->ops.clip(trial->device, out, in, 8, c.backward);
    trial_expect(trial, out, 0);
    return true;
}
