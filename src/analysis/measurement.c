#include "analysis/measurement.h"

Measurements measurements_new(const GPtrArray *arms, const Samples *windows, int64_t scored) {
    Measurements all = {windows, samples_count(windows), window_of(windows, 0, scored).context,
                        scored,  (int)arms->len,         g_new(Measurement, arms->len),
                        NULL};
    for (int i = 0; i < all.count; i++)
        all.arms[i] = (Measurement){.arm = arms->pdata[i],
                                    .predicted_kl = NAN,
                                    .scores = g_new0(TokenScore, all.spans * scored),
                                    .costs = g_new0(TaskCost, all.spans)};
    return all;
}

void measurement_fill(Measurement *arm, const Measurements *all, const TokenScore *scores, const TaskCost *costs,
                      NumberType precision) {
    memcpy(arm->scores, scores, all->spans * all->scored * sizeof *scores);
    memcpy(arm->costs, costs, all->spans * sizeof *costs);
    arm->figures = figures_of(scores, all->spans * all->scored);
    arm->precision = precision;
    arm->is_filled = true;
}

Figures measurement_of_text(const Measurements *all, const Measurement *arm, int text) {
    int64_t tokens = spans_of_a_text(all) * all->scored;
    return figures_of(arm->scores + text * tokens, tokens);
}

double measurement_kl_between(const Measurements *all, const Measurement *arm, int64_t first, int64_t end) {
    double sum = 0;
    for (int64_t span = 0; span < all->spans; span++)
        for (int64_t position = first; position < end; position++)
            sum += arm->scores[span * all->scored + position].kl;
    return sum / (double)(all->spans * (end - first));
}

void measurements_clear(Measurements *measurements) {
    for (int i = 0; i < measurements->count; i++) {
        g_free(measurements->arms[i].scores);
        g_free(measurements->arms[i].costs);
    }
    g_free(measurements->arms);
    *measurements = (Measurements){0};
}

NumberType precision_by_name(const char *name) {
    NumberType type = TYPE_F16;
    while (type != TYPE_F32 && !g_str_equal(name, type_name(type)))
        type--;
    return type;
}
