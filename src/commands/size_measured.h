// The figures of `size` that come from real buffers.
#pragma once

#include <stdint.h>

#include "base/json.h"

// Adds `packing` and `cache`. `arms` starts with `ref`; those that lack tables or scales get blank ones.
bool size_add_measured(json_t *figures, const GPtrArray *arms, uint64_t seed, GError **error);
