// Where an engine's weights lie. A part is a layer or, after the last, the head. A slot is device memory for one part:
// a part has its own, or takes turns with others. A second thread loads the part that a pass will ask for next.
#pragma once

#include "pass/engine.h"

Slots *slots_new(Engine *engine);
void slots_free(Engine *engine);

static inline int slots_part_count(const Engine *engine) {
    return engine->model->config.layers + 1;
}

// Of device memory, with the transposes if the engine is for backward passes.
size_t slots_part_bytes(const Engine *engine, int part);
size_t slots_bytes(const Engine *engine); // of all slots

// What has been taken so far; of shared memory, this rank's share.
size_t slots_held_bytes(const Engine *engine);

// Of host memory, for loading.
size_t slots_staging_bytes(const Engine *engine);

// Makes the engine's description of the part true, until the next call.
bool slots_fetch(Engine *engine, int part, bool backward, GError **error);

// For an engine that keeps all parts and has loaded none: they lie in `memory`, one after another, which the engine
// keeps a reference to. Each must then be settled.
void slots_use_memory(Engine *engine, GBytes *memory);

// Loads a part for good. Without `fills`, its memory is taken to be filled by others before any pass.
bool slots_settle(Engine *engine, int part, bool fills, GError **error);

// Of a settled part, on a device whose transposes are views.
void *slots_block(const Engine *engine, int part);
