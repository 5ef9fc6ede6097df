// Spares the ranks from each reading and keeping all weights.
#pragma once

#include "commands/run.h"

// Collective, for an engine that has its memory plan and has loaded nothing. If it keeps all weights, CPU ranks load
// one copy a node together, and GPUs get theirs from rank 0's. Otherwise each rank loads what its passes ask for.
bool weight_sharing_start(Engine *engine, const Binding *binding, GError **error);
