// The backward ops as their definitions read.
#include <glib.h>

#include "kernels/cpu/plain.h"
#include "kernels/experts.h"

static Weights transpose(Device *device, const Weights *weights) {
    int64_t outputs = weights->outputs, inputs = weights->inputs;
    Matrix from = matrix_dense(weights->data, weights->type, weights->groups * outputs, inputs);
    Matrix to =
        matrix_dense(device->ops.allocate(device, matrix_bytes(from)), from.type, weights->groups * inputs, outputs);
    for (int64_t row = 0; to.data && row < from.rows; row++)
        for (int64_t col = 0; col < inputs; col++)
            matrix_set(to, row / outputs * inputs + col, row % outputs, matrix_get(from, row, col));
    return weights_cut_rows((Weights){.data = to.data, .type = to.type, .outputs = to.rows, .inputs = to.cols},
                            weights->groups);
}

static void probe([[maybe_unused]] Device *device, Matrix out, Matrix logits, const uint32_t *keys, float scale) {
    g_autofree double *roots = g_new0(double, out.cols);
    for (int64_t row = 0; row < logits.rows; row++) {
        const float *x = matrix_at(logits, row, 0);
        double max = -INFINITY, sum = 0, signed_sum = 0;
        for (int64_t i = 0; i < logits.cols; i++)
            max = fmax(max, x[i]);
        for (int64_t i = 0; i < logits.cols; i++)
            sum += exp(x[i] - max);
        for (uint32_t i = 0; i < logits.cols; i++) {
            roots[i] = sqrt(exp(x[i] - max) / sum) * (PROBE_SIGN_BIT(keys[row], i) ? -1 : 1);
            signed_sum += roots[i];
        }
        for (int64_t i = 0; i < out.cols; i++)
            matrix_set(out, row, i, scale * (roots[i] - roots[i] * roots[i] * signed_sum));
    }
}

static void norm_backward([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in,
                          const Norm *norm, bool accumulate) {
    double size = (double)in.cols;
    for (int64_t row = 0; row < in.rows; row++) {
        const float *x = matrix_at(in, row, 0), *given = matrix_at(out_gradient, row, 0);
        float *out = matrix_at(in_gradient, row, 0);
        double mean = 0, mean_gradient = 0, variance = norm->epsilon, along = 0;
        for (int64_t i = 0; norm->centred && i < in.cols; i++) {
            mean += x[i] / size;
            mean_gradient += (double)given[i] * norm->weight[i] / size;
        }
        for (int64_t i = 0; i < in.cols; i++) {
            variance += (x[i] - mean) * (x[i] - mean) / size;
            along += (x[i] - mean) * given[i] * norm->weight[i] / size;
        }
        for (int64_t i = 0; i < in.cols; i++)
            out[i] = (accumulate ? out[i] : 0) +
                     ((double)given[i] * norm->weight[i] - mean_gradient - (x[i] - mean) * along / variance) /
                         sqrt(variance);
    }
}

static void activate_backward([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in,
                              Activation activation) {
    int64_t cols = out_gradient.cols;
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t col = 0; col < cols; col++) {
            float x = matrix_get(in, row, col), given = matrix_get(out_gradient, row, col);
            float gated = in.cols > cols ? matrix_get(in, row, cols + col) : 1;
            matrix_set(in_gradient, row, col, given * gated * activation_slope(activation, x));
            if (in.cols > cols)
                matrix_set(in_gradient, row, cols + col, given * activation_apply(activation, x));
        }
}

static void add_scaled(Matrix sums, int64_t sum_row, int64_t first, double factor, Matrix x, int64_t row) {
    for (int64_t i = 0; i < x.cols; i++)
        *(float *)matrix_at(sums, sum_row, first + i) += factor * matrix_get(x, row, i);
}

static void attend_backward(const Attention *call, const AttentionGradients *gradients, int64_t row, int head) {
    int size = call->head_size, first = head * size,
        kv_first = head / (int)(call->queries.cols / call->keys.cols) * size;
    Matrix query = matrix_cols(call->queries, first, size), given = matrix_cols(gradients->out, first, size);
    Matrix keys = matrix_cols(call->keys, kv_first, size), values = matrix_cols(call->values, kv_first, size);
    double log_sum_exp = call->log_sum_exp[row * (call->queries.cols / size) + head];
    double mean = plain_dot(given, row, matrix_cols(call->out, first, size), row);
    for (int64_t key = call->window ? MAX(row + 1 - call->window, 0) : 0; key <= row; key++) {
        double weight = exp(call->scale * plain_dot(query, row, keys, key) - log_sum_exp);
        double score = weight * (plain_dot(given, row, values, key) - mean) * call->scale;
        add_scaled(gradients->queries, row, first, score, keys, key);
        add_scaled(gradients->keys, key, kv_first, score, query, row);
        add_scaled(gradients->values, key, kv_first, weight, given, row);
        if (row - key >= call->recent) {
            add_scaled(gradients->far_keys, key, kv_first, score, query, row);
            add_scaled(gradients->far_values, key, kv_first, weight, given, row);
        }
    }
}

static void attention_backward([[maybe_unused]] Device *device, const Attention *call,
                               const AttentionGradients *gradients) {
    const Matrix sums[] = {gradients->queries, gradients->keys, gradients->values, gradients->far_keys,
                           gradients->far_values};
    for (size_t i = 0; i < G_N_ELEMENTS(sums); i++)
        for (int64_t row = 0; row < sums[i].rows; row++)
            memset(matrix_at(sums[i], row, 0), 0, sums[i].cols * sizeof(float));
    for (int64_t row = 0; row < call->queries.rows; row++)
        for (int head = 0; head < call->queries.cols / call->head_size; head++)
            attend_backward(call, gradients, row, head);
}

void plain_install_backward(Ops *ops) {
    ops->transpose = transpose;
    ops->probe = probe;
    ops->norm_backward = norm_backward;
    ops->activate_backward = activate_backward;
    ops->attention_backward = attention_backward;
}
