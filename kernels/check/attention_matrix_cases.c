#include "kernels/check/trial.h"

bool attention_matrix_case(Trial *trial, int number) {
    static const struct {
        int rows, start, keys, head_size, window;
        bool causal, biased;
        float spread;
    } cases[] = {{10, 45, 55, 64, 50, true, true, 2},    {1, 0, 1, 8, 0, true, false, 2},
                 {197, 0, 197, 64, 0, true, false, 2},   {70, 130, 200, 128, 0, true, false, 2},
                 {150, 77, 227, 80, 60, true, false, 2}, {40, 3, 43, 16, 1, true, false, 2},
                 {67, 0, 67, 64, 0, false, true, 2},     {35, 90, 49, 192, 0, false, false, 2},
                 {33, 20, 150, 256, 0, true, true, 1},   {50, 0, 50, 8, 0, true, false, 5}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows from %d, %d keys, head size %d, window %d", c.rows, c.start, c.keys, c.head_size,
                c.window);
    Matrix figures = trial_output(trial, TYPE_F32, 1, c.rows * FIGURE_COUNT);
    AttentionMatrix call = {.out = trial_output(trial, number % 2 ? TYPE_F32 : TYPE_F16, c.rows, c.keys),
                            .figures = figures.data,
                            .queries = trial_input(trial, trial->type, c.rows, c.head_size, c.spread),
                            .start = c.start,
                            .causal = c.causal,
                            .window = c.window,
                            .scale = 1 / sqrtf((float)c.head_size)};
    call.keys = trial_input(trial, number % 3 ? trial->type : TYPE_F32, c.keys, c.head_size, c.spread);
    call.bias = c.biased ? trial_vector(trial, c.rows + c.keys - 1) : NULL;
    trial->device->ops.attention_matrix(trial->device, &call);
    // A row's largest probability can be ten times its root mean square.
    trial_expect(trial, call.out, 3 * F32_BOUND);
    trial_expect(trial, matrix_dense(figures.data, TYPE_F32, c.rows, FIGURE_COUNT), F32_BOUND);
    return true;
}
