// The dictionaries and fp8 scales of a job's arms, fitted on SET_FIT and then frozen.
#pragma once

#include "commands/run.h"

// Collective. Gives scales to the arms that need them, and adds dictionaries.safetensors to the results. An arm's
// scales depend on neither the other arms nor the ranks.
bool dictionaries_fit(GPtrArray *arms, Run *run, Results *results, GError **error);
