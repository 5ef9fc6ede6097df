// Arms as serving engines hold them.
#pragma once

#include "cache/arm.h"

// From ENGINE:SIDE[/SIDE][+skipA.B], where a side is [NxTYPE-]TYPE[-MxTYPE].
Arm *engine_arm_parse(const char *text, const ModelConfig *config, GError **error);

// A few words for a table, or NULL if no engine holds a cache as the arm does.
const char *engines_that_load(const Arm *arm);
