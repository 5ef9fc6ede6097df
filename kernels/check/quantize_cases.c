#include "kernels/check/trial.h"

bool quantize_case(Trial *trial, int number) {
    // Two paths through the trellis can tie within rounding, so the fitted formats get few rows.
    static const struct {
        int rows, head_size;
        bool fitted, difference, in_place;
        float spread;
    } cases[] = {{2, 64, true, false, false, 3},  {131, 128, false, false, false, 40},
                 {37, 96, false, true, false, 1}, {9, 256, false, false, true, 1e3f},
                 {40, 32, true, false, false, 0}, {1, 160, true, true, true, 9}};
    static const Format formats[] = {{FORMAT_MINMAX, 2, 0, false, false},  {FORMAT_MINMAX, 8, 0, false, false},
                                     {FORMAT_MINMAX, 4, 0, true, false},   {FORMAT_ABSMAX, 4, 32, true, false},
                                     {FORMAT_ABSMAX, 3, 16, false, false}, {FORMAT_F16, 16, 0, false, false},
                                     {FORMAT_BF16, 16, 0, false, false},   {FORMAT_EXACT, 16, 0, false, false},
                                     {FORMAT_FITTED, 1, 0, false, false},  {FORMAT_FITTED, 4, 0, false, false}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows, head size %d", c.rows, c.head_size);
    int heads = G_N_ELEMENTS(formats) - (c.fitted ? 0 : 2);
    Quantize call = {.in = trial_input(trial, TYPE_F32, c.rows, heads * c.head_size, c.spread),
                     .head_size = c.head_size,
                     .difference = c.difference,
                     .start = 77};
    call.formats = trial_upload(trial, formats, sizeof formats);
    call.out = c.in_place ? call.in : trial_output(trial, trial->type, call.in.rows, call.in.cols);
    trial->device->ops.quantize(trial->device, &call);
    trial_expect(trial, call.out, F32_BOUND);
    return true;
}
