// What is stored of the serving engines' settings.
#pragma once

#include "analysis/budget.h"
#include "output/results.h"

// The summary's `engines` and `safe_kl`. It comes after the arms, whose measurements it takes over. With an engine in
// the budget, the plan is that one's recommended setting.
void results_add_engines(Results *results, const Sweep *sweep, Budget budget, const Arm *plan, double safe_kl);

// The summary's `fp8_scales`, from a sweep that has them.
void results_add_fp8_scales(Results *results, const Sweep *sweep);

// The entry of the summary's `engines` with that name, and its setting with a mark; or NULL.
json_t *summary_engine(const json_t *summary, const char *name);
json_t *summary_marked(const json_t *engine, const char *mark);
