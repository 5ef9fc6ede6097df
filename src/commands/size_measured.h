// The figures of `size` that come from real buffers.
#pragma once

#include <stdint.h>

#include "base/json.h"

// Adds `packing` and `cache`. `arms` starts with `ref`, and needs no tables or scales.
bool size_add_measured(json_t *figures, const GPtrArray *arms, uint64_t seed, GError **error);
