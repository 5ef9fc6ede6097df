// Finds where a pass stops being finite, by running it again and reading back every layer's output.
#pragma once

#include "cache/arm.h"
#include "pass/pass.h"

enum { FAULT_NONE = -2, FAULT_IN_EMBEDDING = -1 };

typedef struct {
    int layer; // or one of the above
    int64_t position;
} Fault;

// Of a batch of one sample.
bool fault_find(Fault *fault, Engine *engine, Batch batch, const Arm *arm, GError **error);
