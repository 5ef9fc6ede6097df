// Each op as its definition reads: one thread, scalar loops, sums in double.
#include <glib.h>

#include "kernels/cpu/plain.h"
#include "kernels/math/clip.h"

static void convert([[maybe_unused]] Device *device, Matrix out, Matrix in) {
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t col = 0; col < in.cols; col++)
            matrix_set(out, row, col, matrix_get(in, row, col));
}

static Weights pack(Device *device, const Matrix *parts, int part_count, NumberType type) {
    Matrix all = matrix_dense(NULL, type, 0, parts[0].cols);
    for (int i = 0; i < part_count; i++)
        all.rows += parts[i].rows;
    all.data = device->ops.allocate(device, matrix_bytes(all));
    for (int64_t i = 0, row = 0; all.data && i < part_count; row += parts[i++].rows)
        convert(device, matrix_rows(all, row, parts[i].rows), parts[i]);
    return (Weights){.data = all.data, .type = type, .outputs = all.rows, .inputs = all.cols, .groups = 1};
}

double plain_dot(Matrix a, int64_t a_row, Matrix b, int64_t b_row) {
    double sum = 0;
    for (int64_t col = 0; col < a.cols; col++)
        sum += (double)matrix_get(a, a_row, col) * matrix_get(b, b_row, col);
    return sum;
}

static void matmul([[maybe_unused]] Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias,
                   bool accumulate) {
    Matrix w = matrix_dense(weights->data, weights->type, weights->outputs, weights->inputs);
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t col = 0; col < w.rows; col++)
            matrix_set(out, row, col,
                       plain_dot(in, row, w, col) + (bias ? bias[col] : 0) +
                           (accumulate ? matrix_get(out, row, col) : 0));
}

static void normalize([[maybe_unused]] Device *device, Matrix out, Matrix in, const Norm *norm) {
    for (int64_t row = 0; row < in.rows; row++) {
        const float *x = matrix_at(in, row, 0);
        double mean = 0, variance = 0;
        for (int64_t i = 0; norm->centred && i < in.cols; i++)
            mean += x[i] / (double)in.cols;
        for (int64_t i = 0; i < in.cols; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)in.cols;
        for (int64_t i = 0; i < in.cols; i++)
            matrix_set(out, row, i,
                       (x[i] - mean) / sqrt(variance + norm->epsilon) * norm->weight[i] +
                           (norm->bias ? norm->bias[i] : 0));
    }
}

static void rotate(Device *device, Matrix out, Matrix in, const Rope *rope) {
    int size = rope->head_size, half = (int)rope->table.cols / 2;
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t first = 0; first < in.cols; first += size) {
            float x[HEAD_SIZE_MAX];
            Matrix head = matrix_dense(x, TYPE_F32, 1, size);
            convert(device, head, matrix_cols(matrix_rows(in, row, 1), first, size));
            if (rope->norm_weight)
                normalize(device, head, head, &(Norm){.weight = rope->norm_weight, .epsilon = rope->norm_epsilon});
            const float *cosine = matrix_at(rope->table, rope->positions[row], 0), *sine = cosine + half;
            for (int i = 0; i < half; i++) {
                RopePair pair = rope_pair(i, half, size, rope->interleaved);
                double a = matrix_get(head, 0, pair.left), b = matrix_get(head, 0, pair.right);
                x[pair.left] = a * cosine[i] * rope->cosine_factor - b * sine[i] * rope->sine_factor;
                x[pair.right] = b * cosine[i] * rope->cosine_factor + a * sine[i] * rope->sine_factor;
            }
            convert(device, matrix_cols(matrix_rows(out, row, 1), first, size), head);
        }
}

static void activate([[maybe_unused]] Device *device, Matrix out, Matrix in, Activation activation) {
    for (int64_t row = 0; row < out.rows; row++)
        for (int64_t col = 0; col < out.cols; col++)
            matrix_set(out, row, col,
                       activation_apply(activation, matrix_get(in, row, col)) *
                           (in.cols > out.cols ? matrix_get(in, row, out.cols + col) : 1));
}

static void clip([[maybe_unused]] Device *device, Matrix out, Matrix in, float limit, bool backward) {
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t col = 0; col < in.cols; col++) {
            float x = matrix_get(in, row, col);
            matrix_set(out, row, col,
                       backward ? clip_gradient(matrix_get(out, row, col), x, limit) : clip_value(x, limit));
        }
}

static void attend(const Attention *call, int64_t row, int head) {
    int size = call->head_size, heads = (int)call->queries.cols / size;
    int kv_first = head / (int)(call->queries.cols / call->keys.cols) * size;
    int64_t position = call->start + row, ages = call->window ? MIN(call->window, position + 1) : position + 1;
    Matrix query = matrix_cols(call->queries, head * size, size);
    g_autofree double *scores = g_new(double, ages);
    double max = -INFINITY, sum = 0, mixed[HEAD_SIZE_MAX] = {0};
    for (int64_t age = 0; age < ages; age++) {
        Matrix keys = matrix_cols(age < call->recent ? call->recent_keys : call->keys, kv_first, size);
        scores[age] = call->scale * plain_dot(query, row, keys, position - age);
        max = fmax(max, scores[age]);
    }
    for (int64_t age = 0; age < ages; age++) {
        Matrix values = age < call->recent ? call->recent_values : call->values;
        double weight = exp(scores[age] - max);
        sum += weight;
        for (int i = 0; i < size; i++)
            mixed[i] += weight * matrix_get(values, position - age, kv_first + i);
    }
    for (int i = 0; i < size; i++)
        matrix_set(call->out, row, head * size + i, mixed[i] / sum);
    if (call->log_sum_exp)
        call->log_sum_exp[row * heads + head] = max + log(sum);
}

static void attention([[maybe_unused]] Device *device, const Attention *call) {
    for (int64_t row = 0; row < call->queries.rows; row++)
        for (int head = 0; head < call->queries.cols / call->head_size; head++)
            attend(call, row, head);
}

static void score([[maybe_unused]] Device *device, Score *scores, Matrix logits, Matrix reference,
                  const int32_t *targets, int32_t first_token) {
    for (int64_t row = 0; row < logits.rows; row++) {
        const float *a = matrix_at(logits, row, 0), *r = matrix_at(reference, row, 0);
        Score tile = {.max = a[0], .reference_max = r[0]};
        for (int32_t i = 1; i < logits.cols; i++) {
            tile.best = a[i] > tile.max ? i : tile.best;
            tile.max = fmaxf(tile.max, a[i]);
            tile.reference_max = fmaxf(tile.reference_max, r[i]);
        }
        for (int32_t i = 0; i < logits.cols; i++) {
            double weight = exp((double)r[i] - tile.reference_max);
            tile.sum += exp((double)a[i] - tile.max);
            tile.reference_sum += weight;
            tile.gap += weight * ((double)r[i] - a[i]);
        }
        score_add_tile(&scores[row], tile, a, logits.cols, targets[row], first_token);
    }
}

static void head_dots([[maybe_unused]] Device *device, float *out, Matrix a, Matrix b, int head_size) {
    for (int64_t row = 0; row < a.rows; row++)
        for (int64_t first = 0; first < a.cols; first += head_size)
            *out++ = plain_dot(matrix_cols(a, first, head_size), row, matrix_cols(b, first, head_size), row);
}

void plain_install(Ops *ops) {
    ops->pack = pack;
    ops->convert = convert;
    ops->matmul = matmul;
    ops->norm = normalize;
    ops->rope = rotate;
    ops->activate = activate;
    ops->clip = clip;
    ops->quantize = plain_quantize;
    ops->attention = attention;
    ops->attention_matrix = plain_attention_matrix;
    ops->score = score;
    ops->head_dots = head_dots;
    plain_install_backward(ops);
    plain_install_delta(ops);
    plain_install_experts(ops);
    plain_install_packed(ops);
}
