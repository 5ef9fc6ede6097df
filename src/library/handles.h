// What the library's handles hold.
#pragma once

#include "cache/arm.h"
#include "library/status.h"

// In a GLib box with an atomic count: one for the user, and one for each cache.
struct KvcalArm {
    ModelConfig config;
    Arm *arm;
};

bool library_layer_shape(KvcalLayer *shape, const KvcalArm *arm, int layer, GError **error);
