// The figures that are reported of a run of scored tokens.
#pragma once

#include "pass/scoring.h"

typedef struct {
    double mean_kl, kl_low, kl_high; // a 95% interval; NaN for a single token
    double median_kl, p99_kl, top1, ppl;
} Figures;

// `scores` is in the order of the text.
Figures figures_of(const TokenScore *scores, int64_t count);

// One arm's mean KL less another's on the same tokens, with its 95% interval.
typedef struct {
    double kl, low, high;
} Difference;

Difference difference_of(const TokenScore *scores, const TokenScore *others, int64_t count);

void floats_sort(float *values, int64_t count);

// Linear between neighbours, as in numpy and PyTorch.
double sorted_quantile(const float *sorted, int64_t count, double share);
