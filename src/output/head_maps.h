// sensitivity_map.json and bit_allocation.json, which are keyed by layer, then by entry.
#pragma once

#include "analysis/sweep.h"
#include "output/results.h"

// Of Entry, in the order of their cells.
GArray *entries_list(const ModelConfig *config);

void results_add_sensitivity_map(Results *results, const Sweep *sweep);

json_t *plan_bit_allocation(const Arm *plan);
