#pragma once

#include "analysis/budget.h"
#include "commands/splits.h"

// `length` serves if there is no --length.
static inline bool budget_read(Budget *budget, const Options *options, int64_t length, GError **error) {
    BudgetKind kind = options->memory > 0 ? BUDGET_MEMORY : options_limit_kl(options) ? BUDGET_KL : BUDGET_BITS;
    const double limits[] = {
        [BUDGET_BITS] = options->bits, [BUDGET_MEMORY] = options->memory, [BUDGET_KL] = options->max_kl};
    *budget = (Budget){kind,
                       limits[kind],
                       options->length ? options->length : length,
                       MAX(options->batch, 1),
                       options->engine ? engine_find(options->engine, error) : NULL,
                       options->any_kernels,
                       1};
    return !options->engine || budget->engine;
}
