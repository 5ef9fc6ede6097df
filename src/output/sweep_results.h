// A sweep in a result folder.
#pragma once

#include "analysis/reservoir.h"
#include "analysis/sweep.h"
#include "output/results.h"

// /sweep and, of a priced one, the summary's `sweep`.
void results_add_sweep(Results *results, const Sweep *sweep);

// /samples, from [cell] samples of at most `capacity` rows.
void results_add_samples(Results *results, const ModelConfig *config, const CellSample *samples, int capacity);

// Of `config`, which the sweep borrows, only the shape of the cache is filled.
bool sweep_read(Sweep *sweep, ModelConfig *config, const char *folder, json_t *summary, GError **error);

// Of the datasets that have a place for every cell.
Dimension head_dimension(const ModelConfig *config);
