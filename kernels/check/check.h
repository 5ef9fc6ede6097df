// Checks a device's ops against the plain CPU ops, on seeded inputs in guarded buffers.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

typedef struct {
    const char *op;
    NumberType type;
    int cases;
    double worst;     // the largest error as a share of its bound; infinite for a NaN or a damaged guard
    char detail[384]; // the case that had it
    bool device_failed;
} OpCheck;

// An OpCheck for each op and type, up to the first in which the device fails.
GArray *check_ops(Device *device);

bool check_passed(const OpCheck *check, const Device *device, GError **error);

// One small case of each op, in a few milliseconds. `unused` names ops to leave out, and ends with NULL.
bool check_ops_briefly(Device *device, NumberType type, const char *const *unused, GError **error);
