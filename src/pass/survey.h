// A forward pass with an exact cache, for what looks at each layer's keys and values.
#pragma once

#include "pass/pass.h"

// Calls `visit` while the pass holds the exact keys and values of a layer that has a cache. The caller has added its
// own buffers to the pass's arena.
bool survey_layers(Pass *pass, void (*visit)(void *context, int layer), void *context, GError **error);
