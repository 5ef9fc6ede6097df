// Fits a run's engines to the memory of a rank, and says how.
#pragma once

#include "commands/run.h"

// For an engine that has just been opened. Fails if the run cannot fit.
bool memory_plan_apply(Run *run, Engine *engine, GError **error);

// Fails if the run would not fit in f32, which --precision auto may need late.
bool memory_plan_check_f32(const Run *run, GError **error);
