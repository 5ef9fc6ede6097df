// Measures arms on a set of windows, each in the precision that its KL needs.
#pragma once

#include "analysis/sweep.h"
#include "commands/run.h"

// Collective. The first arm is `ref`. The measurements borrow the arms. `sweep` predicts their KL, or is NULL.
bool verify_arms(Measurements *measurements, Run *run, Set set, const GPtrArray *arms, const Sweep *sweep,
                 GError **error);

// The same for those of the measurements that are not filled yet.
bool verify_missing(Measurements *measurements, Run *run, Set set, const Sweep *sweep, GError **error);
