#include "kernels/check/trial.h"

enum { FITTED_FORMATS = 8 }; // the last ones

const Format trial_formats[] = {
    {.kind = FORMAT_MINMAX, .bits = 2},
    {.kind = FORMAT_MINMAX, .bits = 8},
    {.kind = FORMAT_MINMAX, .bits = 4, .rotated = true},
    {.kind = FORMAT_ABSMAX, .bits = 4, .group = 32, .rotated = true},
    {.kind = FORMAT_ABSMAX, .bits = 3, .group = 16},
    {.kind = FORMAT_SEARCHED, .bits = 3, .group = 32, .rotated = true, .rotation_limit = 16},
    {.kind = FORMAT_SEARCHED, .bits = 6, .group = 8},
    {.kind = FORMAT_DICTIONARY, .bits = 3, .group = 32, .index_bits = 5},
    {.kind = FORMAT_DICTIONARY, .bits = 3, .group = 32, .index_bits = 6, .rotated = true},
    {.kind = FORMAT_E4M3, .bits = 8},
    {.kind = FORMAT_E5M2, .bits = 8},
    {.kind = FORMAT_SCALED_E4M3, .bits = 8},
    {.kind = FORMAT_SYMMETRIC, .bits = 4, .group = 32},
    {.kind = FORMAT_MIDPOINT, .bits = 5, .group = 32, .rotated = true, .rotation_limit = 32},
    {.kind = FORMAT_KIVI, .bits = 2, .group = 32},
    {.kind = FORMAT_KIVI, .bits = 4, .group = 32, .rotated = true},
    {.kind = FORMAT_GGML_SIGNED, .bits = 5, .group = 32},
    {.kind = FORMAT_GGML_REFITTED, .bits = 4, .group = 32},
    {.kind = FORMAT_GGML_OFFSET, .bits = 4, .group = 32},
    {.kind = FORMAT_GGML_OFFSET, .bits = 3},
    {.kind = FORMAT_GGML_Q8, .bits = 8, .group = 32},
    {.kind = FORMAT_GGML_IQ4, .bits = 4, .group = 32},
    {.kind = FORMAT_VLLM_INT8, .bits = 8},
    {.kind = FORMAT_VLLM_FP8, .bits = 8},
    {.kind = FORMAT_VLLM_INT4, .bits = 4},
    {.kind = FORMAT_LLOYD, .bits = 3, .rotated = true},
    {.kind = FORMAT_LLOYD, .bits = 4},
    {.kind = FORMAT_MXFP4, .bits = 4, .group = 16},
    {.kind = FORMAT_F16, .bits = 16},
    {.kind = FORMAT_BF16, .bits = 16},
    {.kind = FORMAT_EXACT, .bits = 16},
    {.kind = FORMAT_FITTED, .bits = 1},
    {.kind = FORMAT_FITTED, .bits = 4, .after_rope = true},
    {.kind = FORMAT_FITTED, .bits = 2, .after_rope = true},
    {.kind = FORMAT_FITTED, .bits = 3, .after_rope = true},
    {.kind = FORMAT_FITTED, .bits = 5, .after_rope = true},
    {.kind = FORMAT_FITTED, .bits = 6},
    {.kind = FORMAT_FITTED, .bits = 7},
    {.kind = FORMAT_FITTED, .bits = 8, .after_rope = true}};
const int trial_format_count = G_N_ELEMENTS(trial_formats);

const float *trial_scales(Trial *trial, float spread) {
    float scales[SCALES_MAX];
    for (int i = 0; i < SCALES_MAX; i++)
        scales[i] = f16_round_saturating((spread + 0.01f) * (float)(i + 12) / 96);
    return trial_upload(trial, scales, sizeof scales);
}

bool quantize_case(Trial *trial, int number) {
    // Two paths through the trellis can tie within rounding, so the fitted formats get few rows.
    static const struct {
        int rows, head_size;
        bool fitted, difference, in_place;
        float spread;
    } cases[] = {{2, 64, true, false, false, 3},  {131, 128, false, false, false, 40},
                 {37, 96, false, true, false, 1}, {9, 256, false, false, true, 1e3f},
                 {40, 32, true, false, false, 0}, {1, 160, true, true, true, 9}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows, head size %d", c.rows, c.head_size);
    int heads = trial_format_count - (c.fitted ? 0 : FITTED_FORMATS);
    Quantize call = {.in = trial_input(trial, TYPE_F32, c.rows, heads * c.head_size, c.spread),
                     .head_size = c.head_size,
                     .difference = c.difference,
                     .start = 77,
                     .keys = number % 3 != 2,
                     .waited = number % 2};
    call.formats = trial_upload(trial, trial_formats, sizeof trial_formats);
    call.scales = trial_scales(trial, c.spread);
    call.out = c.in_place ? call.in : trial_output(trial, trial->type, call.in.rows, call.in.cols);
    trial->device->ops.quantize(trial->device, &call);
    trial_expect(trial, call.out, F32_BOUND);
    return true;
}
