#include <glib.h>

#include "kernels/cpu/plain.h"

static void fill_row(const AttentionMatrix *call, int64_t row, double *weights) {
    int64_t first = matrix_first_key(call, row), end = matrix_key_end(call, row);
    double max = -INFINITY, sum = 0, figures[FIGURE_COUNT] = {0};
    for (int64_t key = first; key < end; key++) {
        weights[key] = call->scale * plain_dot(call->queries, row, call->keys, key) +
                       (call->bias ? matrix_row_bias(call, row)[key] : 0);
        max = fmax(max, weights[key]);
    }
    for (int64_t key = first; key < end; key++)
        sum += weights[key] = exp(weights[key] - max);
    for (int64_t key = 0; key < call->keys.rows; key++) {
        double probability = key >= first && key < end ? weights[key] / sum : 0;
        matrix_set(call->out, row, key, probability);
        figures[FIGURE_ENTROPY] -= probability == 0 ? 0 : probability * log(probability);
        figures[FIGURE_DISTANCE] += probability * (double)llabs(call->start + row - key);
        figures[FIGURE_FIRST_KEY] += key == 0 ? probability : 0;
    }
    for (HeadFigure figure = 0; figure < FIGURE_COUNT; figure++)
        call->figures[row * FIGURE_COUNT + figure] = figures[figure];
}

void plain_attention_matrix([[maybe_unused]] Device *device, const AttentionMatrix *call) {
    g_autofree double *weights = g_new(double, call->keys.rows);
    for (int64_t row = 0; row < call->queries.rows; row++)
        fill_row(call, row, weights);
}
