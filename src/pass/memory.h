// The memory plan: whether weights stay on the device, and how many rows and arms a pass takes at a time.
#pragma once

#include "pass/forward.h"

// The most that a run will ask of an engine.
typedef struct {
    Window window;     // the longest that is scored; with no scored rows, the one pass of a run that scores nothing
    size_t held_bytes; // beside that pass
    Arms arms;
    Window probe;     // of the rounding floor
    int64_t fit_rows; // of the longest pass over fit text, or 0
    bool fits_backwards;
} Workload;

typedef struct {
    bool fits; // if not, the rest describes the smallest way to run
    size_t weight_bytes, activation_bytes;
    int arms_together;
} MemoryPlan;

// Sets the engine's `keeping`, `fixed_layers` and `chunk_rows`, before it has loaded anything.
MemoryPlan memory_plan(Engine *engine, const Workload *workload);
