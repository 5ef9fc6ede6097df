// Lays a part of a model out in one block of device memory. The layout follows from the shapes alone, so a block that
// one rank has filled serves any other.
#pragma once

#include "pass/engine.h"

// A backward pass needs the second too. Where a transpose is a view, that takes no bytes.
typedef enum { COPY_FORWARD, COPY_TRANSPOSED, COPY_COUNT } Copy;

typedef struct {
    size_t bytes;         // a multiple of 256
    size_t staging_bytes; // of host memory, at most, while it is filled
    const char *failure;  // of the device, or NULL
} Placement;

// Points the engine's description of the part into `block`, or only counts if that is NULL. With `fills` it also
// writes the values, and waits for them. Any thread may call it; the forward copy comes first.
Placement placement_make(Engine *engine, int part, Copy copy, char *block, bool fills);
