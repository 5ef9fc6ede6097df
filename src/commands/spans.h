// Scores spans x arms across ranks. No number depends on how they are split.
#pragma once

#include "commands/run.h"

// Collective, on the run's engine. Fills the scores and costs of all of `out`, whose first arm is `ref`.
bool spans_score(Measurements *out, const Run *run, const char *name, GError **error);
