// What the library's handles hold.
#pragma once

#include "cache/packed.h"
#include "library/status.h"

// In a GLib box with an atomic count: one for the user, and one for each cache.
struct KvcalArm {
    ModelConfig config;
    Arm *arm;
    Device *device;
    PackedCache *empty; // every cache starts as its copy, and so shares its tables
};

bool library_layer_shape(KvcalLayer *shape, const KvcalArm *arm, int layer, GError **error);
