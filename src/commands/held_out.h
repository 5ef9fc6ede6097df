// A plan's tables look better on the tokens that they were fitted on, so its summary keeps marks of those.
#pragma once

#include "commands/run.h"

#define FIT_MARKS "fit_marks"

void held_out_add_marks(Results *results, const Run *run);

// Refuses an arm of `run` whose tables were fitted on some of the scored windows.
bool held_out_check_plans(const Run *run, GError **error);
