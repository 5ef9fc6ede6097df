// The best plan that a priced sweep allows within a budget.
#pragma once

#include "analysis/frontier.h"

typedef enum { BUDGET_BITS, BUDGET_MEMORY, BUDGET_KL } BudgetKind;

typedef struct {
    BudgetKind kind;
    double limit; // bits a value; bytes of `batch` sequences and the tables; or predicted KL
    int64_t length, batch;
    const ServingEngine *engine; // that must load the plan, or NULL
    bool any_kernels;            // its setting may need a build flag
    double understatement; // of a limit of KL: the factor by which predictions are taken to fall short, if above 1
} Budget;

// The least predicted KL within a size, or the least size within a KL. Where the budget cannot be met, the plan that
// comes nearest.
Arm *budget_allocate(const Sweep *sweep, Budget budget);

// The same choice among offers, of which there is at least one.
const Offer *budget_pick(const Sweep *sweep, Budget budget, const GArray *offers);

// What the plan takes, in the budget's unit.
double budget_spent(const Sweep *sweep, Budget budget, const Arm *plan);

// Refuses an engine that cannot quantize this model's cache. It comes before all else here.
bool budget_check_engine(const Sweep *sweep, Budget budget, GError **error);

// Refuses a budget that no plan meets, naming the nearest that one does. A budget of size needs no prices yet.
bool budget_check(const Sweep *sweep, Budget budget, GError **error);

// Rounds up to three digits, so that a figure that a message names can be given back as a limit.
double round_up_for_user(double value);
