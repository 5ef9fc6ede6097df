// What `evaluate` stores of each span and arm, and the way back.
#pragma once

#include "analysis/measurement.h"
#include "output/results.h"

// results.jsonl, and /scores/span_ends. `ends` is of int64_t.
void results_add_span_rows(Results *results, const Measurements *all, const GArray *ends);

// On this rank alone. Fills each arm that is `wanted` from a finished folder that has it, on the same spans.
bool span_rows_read(Measurements *all, const bool *wanted, const char *folder, const json_t *summary, GError **error);
