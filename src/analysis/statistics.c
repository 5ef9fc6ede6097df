#include "analysis/statistics.h"

#include <stdlib.h>

enum { STRETCHES = 16 };

// The 97.5th percentile of Student's t, from 1 degree of freedom.
static const double student_t[STRETCHES - 1] = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306,
                                                2.262,  2.228, 2.201, 2.179, 2.160, 2.145, 2.131};

static double mean_kl(const TokenScore *scores, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += scores[i].kl;
    return sum / (double)count;
}

static double mean_excess(const TokenScore *scores, const TokenScore *others, int64_t first, int64_t end) {
    return mean_kl(scores + first, end - first) - (others ? mean_kl(others + first, end - first) : 0);
}

// Half the 95% interval of the mean KL, less that of `others` unless they are NULL. Nearby tokens are correlated, so
// the spread comes from the means of long stretches.
static double margin_of(const TokenScore *scores, const TokenScore *others, int64_t count) {
    int stretches = (int)MIN(STRETCHES, count);
    if (stretches < 2)
        return NAN;
    double mean = mean_excess(scores, others, 0, count), squares = 0;
    for (int i = 0; i < stretches; i++)
        squares += pow(mean_excess(scores, others, count * i / stretches, count * (i + 1) / stretches) - mean, 2);
    return student_t[stretches - 2] * sqrt(squares / (stretches - 1) / stretches);
}

// Symmetric in the logarithm, since KL is positive and has a long tail.
static void add_interval(Figures *figures, const TokenScore *scores, int64_t count) {
    double margin = margin_of(scores, NULL, count), factor = exp(margin == 0 ? 0 : margin / figures->mean_kl);
    figures->kl_low = figures->mean_kl / factor;
    figures->kl_high = figures->mean_kl * factor;
}

Difference difference_of(const TokenScore *scores, const TokenScore *others, int64_t count) {
    double mean = mean_excess(scores, others, 0, count), margin = margin_of(scores, others, count);
    return (Difference){mean, mean - margin, mean + margin};
}

static int compare_floats(const void *a, const void *b) {
    float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

void floats_sort(float *values, int64_t count) {
    qsort(values, count, sizeof *values, compare_floats);
}

double sorted_quantile(const float *sorted, int64_t count, double share) {
    double place = share * (double)(count - 1), below = floor(place);
    return sorted[(int64_t)below] * (1 - (place - below)) + sorted[(int64_t)ceil(place)] * (place - below);
}

Figures figures_of(const TokenScore *scores, int64_t count) {
    Figures figures = {.mean_kl = mean_kl(scores, count)};
    g_autofree float *sorted = g_new0(float, count);
    double nll = 0, agreements = 0;
    for (int64_t i = 0; i < count; i++) {
        sorted[i] = scores[i].kl;
        nll += scores[i].nll;
        agreements += scores[i].top1;
    }
    floats_sort(sorted, count);
    figures.median_kl = sorted_quantile(sorted, count, 0.5);
    figures.p99_kl = sorted_quantile(sorted, count, 0.99);
    figures.top1 = agreements / (double)count;
    figures.ppl = exp(nll / (double)count);
    add_interval(&figures, scores, count);
    return figures;
}
