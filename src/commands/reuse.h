// Takes the rows of arms from finished runs of `evaluate` that differ from this one only in their arms: from the run's
// own folder and, unless --out names that, from those beside it.
#pragma once

#include "commands/run.h"

// Of all that an arm stores by, so far: its scales count once they are fitted.
char *reuse_arm_hash(const Arm *arm);

// A job's `extends`. Fails if the folder holds an arm that the job lacks.
bool reuse_extends(bool *answer, const Run *run, GError **error);

// Collective. Fills what it can of the measurements, and adds to the summary what lets later runs do the same.
bool reuse_rows(Measurements *measurements, const Run *run, Results *results, GError **error);
