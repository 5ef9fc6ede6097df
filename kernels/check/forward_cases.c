// The cases of each forward op, with its bound. Shapes straddle the tiles of every back end.
#include "kernels/check/trial.h"

static const int32_t *scattered_indices(Trial *trial, int64_t count, int32_t limit) {
    g_autofree int32_t *indices = g_new(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        indices[i] = (int32_t)((i * 7919 + limit - 1) % limit);
    return trial_upload(trial, indices, count * sizeof *indices);
}

static bool convert_case(Trial *trial, int number) {
    static const struct {
        NumberType from;
        int rows, cols;
        float spread;
    } cases[] = {{TYPE_F32, 3, 72, 4},
                 {TYPE_BF16, 70, 1031, 6e4f},
                 {TYPE_F16, 33, 264, 1e-4f},
                 {TYPE_F32, 5, 13, 1e-4f},
                 {TYPE_BF16, 1, 8, 1}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d from %s", c.rows, c.cols, type_name(c.from));
    Matrix out = trial_output(trial, trial->type, c.rows, c.cols);
    trial->device->ops.convert(trial->device, out, trial_input(trial, c.from, c.rows, c.cols, c.spread));
    trial_expect(trial, out, 0);
    return true;
}

static bool matmul_case(Trial *trial, int number) {
    static const struct {
        int rows, inputs, outputs;
        NumberType stored;
        bool narrow_out, bias, accumulate;
    } cases[] = {{9, 72, 56, TYPE_BF16, false, true, true},      {1, 8, 3, TYPE_F32, false, false, false},
                 {133, 584, 200, TYPE_BF16, false, false, true}, {37, 264, 1003, TYPE_F16, false, false, false},
                 {64, 1064, 96, TYPE_F32, true, true, false},    {270, 40, 392, TYPE_BF16, true, false, false},
                 {1, 408, 200, TYPE_F32, false, true, true},     {17, 64, 48, TYPE_F16, false, true, false},
                 {1, 104, 50277, TYPE_F16, false, true, false}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d x %d", c.rows, c.inputs, c.outputs);
    Device *device = trial->device;
    Matrix parts[] = {trial_host_input(trial, c.stored, c.outputs / 3, c.inputs, 0.1f),
                      trial_host_input(trial, TYPE_F32, c.outputs - c.outputs / 3, c.inputs, 0.1f)};
    Matrix in = trial_input(trial, trial->type, c.rows, c.inputs, 2);
    const float *bias = c.bias ? trial_vector(trial, c.outputs) : NULL;
    Matrix out = c.accumulate ? trial_input(trial, TYPE_F32, c.rows, c.outputs, 1)
                              : trial_output(trial, c.narrow_out ? trial->type : TYPE_F32, c.rows, c.outputs);
    Weights weights = device->ops.pack(device, parts, 2, trial->type);
    if (weights.data)
        device->ops.matmul(device, out, in, &weights, bias, c.accumulate);
    // A library may round the bias to the output's type first.
    trial_expect(trial, out, c.narrow_out && c.bias ? F32_BOUND + type_epsilon(trial->type) / 2 : F32_BOUND);
    device->ops.release(device, weights.data);
    return true;
}

// With a bf16 checkpoint's weights as a pass keeps them: in f32, a CPU widens them in the product.
static bool matmul_kept_case(Trial *trial, int number) {
    static const struct {
        int rows, inputs, outputs;
    } cases[] = {{9, 72, 56}, {1, 408, 200}, {133, 584, 200}, {270, 40, 392}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d x %d", c.rows, c.inputs, c.outputs);
    Device *device = trial->device;
    Matrix host = trial_host_input(trial, TYPE_BF16, c.outputs, c.inputs, 0.1f);
    Matrix in = trial_input(trial, trial->type, c.rows, c.inputs, 2);
    Matrix out = trial_output(trial, TYPE_F32, c.rows, c.outputs);
    bool keeps_bf16 = trial->type == TYPE_F32 && !device->is_gpu;
    Weights weights = device->ops.pack(device, &host, 1, keeps_bf16 ? TYPE_BF16 : trial->type);
    if (weights.data)
        device->ops.matmul(device, out, in, &weights, NULL, false);
    trial_expect(trial, out, F32_BOUND);
    device->ops.release(device, weights.data);
    return true;
}

static bool norm_case(Trial *trial, int number) {
    static const struct {
        int rows, cols;
        bool centred;
        float spread;
    } cases[] = {
        {3, 72, true, 3}, {67, 576, false, 3e4f}, {2, 8200, true, 1}, {5, 4096, false, 1e-3f}, {1, 8, false, 1}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d x %d", c.rows, c.cols);
    Norm norm = {.weight = trial_vector(trial, c.cols), .epsilon = 1e-5f, .centred = c.centred};
    norm.bias = c.centred ? trial_vector(trial, c.cols) : NULL;
    Matrix out = trial_output(trial, trial->type, c.rows, c.cols);
    trial->device->ops.norm(trial->device, out, trial_input(trial, TYPE_F32, c.rows, c.cols, c.spread), &norm);
    trial_expect(trial, out, F32_BOUND);
    return true;
}

static bool rope_case(Trial *trial, int number) {
    enum { POSITIONS = 23 };
    static const struct {
        int rows, heads, head_size, rotary;
        bool normed, interleaved;
    } cases[] = {{3, 2, 64, 32, true, false},   {70, 9, 64, 64, false, false}, {5, 3, 80, 20, false, false},
                 {9, 1, 256, 256, true, false}, {4, 5, 24, 6, true, false},    {6, 4, 128, 128, false, false},
                 {7, 3, 192, 64, false, true},  {37, 1, 64, 64, false, true},  {4, 5, 24, 6, false, true}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d heads of %d, %d rotary%s", c.heads, c.head_size, c.rotary,
                c.interleaved ? ", interleaved" : "");
    Rope rope = {.table = trial_input(trial, TYPE_F32, POSITIONS, c.rotary, 1),
                 .head_size = c.head_size,
                 .norm_epsilon = 1e-2f,
                 .cosine_factor = number % 2 ? 1 : 0.75f,
                 .sine_factor = number % 2 ? 1 : -0.75f,
                 .interleaved = c.interleaved};
    rope.positions = scattered_indices(trial, c.rows, POSITIONS);
    rope.norm_weight = c.normed ? trial_vector(trial, c.head_size) : NULL;
    Matrix in = trial_input(trial, TYPE_F32, c.rows, c.heads * c.head_size, 3);
    Matrix out = trial->type == TYPE_F32 && number % 3 == 0 ? in : trial_output(trial, trial->type, in.rows, in.cols);
    trial->device->ops.rope(trial->device, out, in, &rope);
    trial_expect(trial, out, F32_BOUND);
    return true;
}

static bool head_dots_case(Trial *trial, int number) {
    static const struct {
        int rows, heads, head_size;
    } cases[] = {{3, 2, 64}, {131, 3, 40}, {33, 1, 256}, {70, 8, 8}, {19, 1, 1096}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows, %d heads of %d", c.rows, c.heads, c.head_size);
    Matrix a = trial_input(trial, trial->type, c.rows, c.heads * c.head_size, 2);
    Matrix b = trial_input(trial, trial->type, a.rows, a.cols, 2),
           out = trial_output(trial, TYPE_F32, 1, c.rows * c.heads);
    trial->device->ops.head_dots(trial->device, out.data, a, b, c.head_size);
    trial_expect(trial, out, F32_BOUND);
    return true;
}

static bool attention_case(Trial *trial, int number) {
    static const struct {
        int rows, start, heads, kv_heads, head_size, recent, window;
        float spread;
    } cases[] = {{10, 61, 2, 1, 64, 5, 0, 2},      {1, 0, 1, 1, 32, 0, 0, 2},      {197, 0, 6, 2, 64, 0, 0, 2},
                 {140, 0, 2, 2, 32, 32, 0, 6},     {131, 170, 4, 1, 128, 0, 0, 2}, {150, 77, 2, 1, 64, 9, 70, 2},
                 {66, 3, 2, 2, 80, 0, 5, 2},       {35, 40, 2, 1, 96, 200, 0, 2},  {70, 30, 1, 1, 192, 1, 0, 2},
                 {67, 66, 2, 1, 256, 32, 0, 2},    {1, 300, 7, 1, 40, 0, 0, 2},    {50, 0, 3, 3, 8, 16, 8, 2},
                 {133, 400, 1, 1, 16, 170, 390, 2}};
    PICK_CASE(cases, number);
    trial_label(trial, "%d rows from %d, head size %d, recent %d, window %d", c.rows, c.start, c.head_size, c.recent,
                c.window);
    Attention call = {.queries = trial_input(trial, trial->type, c.rows, c.heads * c.head_size, c.spread),
                      .start = c.start,
                      .head_size = c.head_size,
                      .recent = c.recent,
                      .window = c.window,
                      .scale = 1 / sqrtf((float)c.head_size)};
    Matrix *cached[] = {&call.keys, &call.values, &call.recent_keys, &call.recent_values};
    for (int i = 0; i < (c.recent ? 4 : 2); i++)
        *cached[i] = trial_input(trial, trial->type, c.start + c.rows, c.kv_heads * c.head_size, c.spread);
    call.out = trial_output(trial, trial->type, call.queries.rows, call.queries.cols);
    Matrix log_sum_exp = trial_output(trial, TYPE_F32, 1, c.rows * c.heads);
    call.log_sum_exp = number % 2 ? NULL : log_sum_exp.data;
    trial->device->ops.attention(trial->device, &call);
    // The probabilities are operands too: each is off by up to half a step, and their errors add at random.
    trial_expect(trial, call.out, 3 * F32_BOUND + 2 * type_epsilon(trial->type));
    if (call.log_sum_exp)
        trial_expect(trial, log_sum_exp, F32_BOUND);
    return true;
}

static bool score_case(Trial *trial, int number) {
    static const struct {
        int rows, vocabulary, tile;
        bool own_reference;
        float spread;
    } cases[] = {{3, 150, 104, false, 8}, {21, 5003, 2048, false, 20}, {9, 1001, 1000, true, 150}, {2, 5, 8, false, 1}};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%d x %d", c.rows, c.vocabulary);
    Device *device = trial->device;
    Matrix logits = trial_input(trial, TYPE_F32, c.rows, c.vocabulary, c.spread);
    Matrix reference = c.own_reference ? logits : trial_input(trial, TYPE_F32, c.rows, c.vocabulary, c.spread);
    const int32_t *targets = scattered_indices(trial, c.rows, c.vocabulary);
    Score *scores = trial_output(trial, TYPE_F32, 1, c.rows * sizeof(Score) / sizeof(float)).data;
    for (int first = 0; first < c.vocabulary; first += c.tile) {
        int count = MIN(c.tile, c.vocabulary - first);
        device->ops.score(device, scores, matrix_cols(logits, first, count), matrix_cols(reference, first, count),
                          targets, first);
    }
    g_autofree Score *got = g_new0(Score, c.rows);
    device->ops.download(device, got, scores, c.rows * sizeof *got);
    Matrix figures = matrix_dense(g_newa(float, 3 * c.rows), TYPE_F32, 3, c.rows);
    for (int row = 0; row < c.rows; row++) {
        matrix_set(figures, 0, row, score_kl(got[row]));
        matrix_set(figures, 1, row, score_negative_log_likelihood(got[row]));
        matrix_set(figures, 2, row, got[row].best);
    }
    figures.data = trial_upload(trial, figures.data, matrix_bytes(figures));
    trial_expect(trial, figures, F32_BOUND / 10);
    return true;
}

const OpCases forward_cases[] = {{"convert", convert_case},
                                 {"matmul", matmul_case},
                                 {"matmul_kept", matmul_kept_case},
                                 {"norm", norm_case},
                                 {"rope", rope_case},
                                 {"activate", activate_case},
                                 {"quantize", quantize_case},
                                 {"attention", attention_case},
                                 {"attention_matrix", attention_matrix_case},
                                 {"score", score_case},
                                 {"head_dots", head_dots_case},
                                 {"delta", delta_case},
                                 {"clip", clip_case},
                                 {"checksum", checksum_case},
                                 {"matmul_groups", matmul_groups_case},
                                 {"route", route_case},
                                 {"gather", gather_case},
                                 {"add_rows", add_rows_case},
                                 {"packed_read", packed_read_case},
                                 {"packed_attention", packed_attention_case},
                                 {NULL, NULL}};
