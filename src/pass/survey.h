// A forward pass with an exact cache, for what looks at each layer's keys and values.
#pragma once

#include "journal/journal.h"
#include "pass/pass.h"

// All that the visits gather. It is saved between layers, under `key`.
typedef struct {
    JournalKey key;
    void *data;
    size_t bytes;
} Findings;

// Calls `visit` while the pass holds the exact keys and values of a layer that has a cache. The caller has added its
// own buffers to the pass's arena.
bool survey_layers(Pass *pass, void (*visit)(void *context, int layer), void *context, Findings findings,
                   GError **error);
