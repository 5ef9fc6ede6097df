// --max-kl: tunes the predicted budget until the KL that is measured on a third split holds.
#pragma once

#include "analysis/budget.h"
#include "commands/run.h"

// Collective. The smallest plan that was tried whose upper bound holds on the tuning text and on recall text.
// If none holds, the finest, and `nearest` gets the limit that it would hold.
Arm *tuning_find_plan(double *nearest, Run *run, const Sweep *sweep, Budget budget, GError **error);
