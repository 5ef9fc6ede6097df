// What is stored of measured arms.
#pragma once

#include "analysis/measurement.h"
#include "output/results.h"

// An entry of the summary's `arms` for one that was not measured, with its KL as predicted for windows of `length`
// tokens.
void results_add_prediction(Results *results, const Arm *arm, int64_t served_length, double kl, int64_t length);

// An entry for each arm, and GROUP/arms and GROUP/scores.
void results_add_measurements(Results *results, const char *group, const Measurements *all, int64_t served_length);

// The parts of that which do not concern the cache's size.
void json_set_measurement(json_t *entry, const Measurements *all, const Measurement *arm);
void results_add_scores(Results *results, const char *group, const Measurements *all);

// `recall_kl` in the first entries, which are of the same arms; and /recall.
void results_add_recall(Results *results, const Measurements *all);

// Paired, between all arms.
void results_add_differences(Results *results, const Measurements *all);

void json_set_figures(json_t *object, Figures figures, NumberType precision);

// On this rank alone: all of a finished folder's /scores, which must be `count`.
bool token_scores_read(TokenScore *scores, const char *folder, int64_t count, GError **error);
