// What other budgets would buy.
#pragma once

#include "analysis/sweep.h"

typedef struct {
    double bits, kl; // a value, at the served length; and predicted
} PlanCost;

// Of PlanCost: plans from the smallest to the finest, each the best for its size.
GArray *plan_frontier(const Sweep *sweep, int64_t length);
