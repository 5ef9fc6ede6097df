// What is stored of a plan.
#pragma once

#include "analysis/budget.h"
#include "output/results.h"

// /plan, the plan's own files, bit_allocation.json, sensitivity_map.json and the summary's `heads`.
void results_add_plan(Results *results, const Arm *plan, const Sweep *sweep);

json_t *plan_bit_allocation(const Arm *plan);

void results_add_budget(Results *results, Budget budget);
