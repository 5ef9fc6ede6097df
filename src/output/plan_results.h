// What is stored of a plan.
#pragma once

#include "analysis/budget.h"
#include "output/results.h"

// /plan, the plan's own files, bit_allocation.json, sensitivity_map.json and the summary's `heads`.
void results_add_plan(Results *results, const Arm *plan, const Sweep *sweep);

void results_add_budget(Results *results, Budget budget);
