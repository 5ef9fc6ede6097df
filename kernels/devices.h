// Finds the program's device. It also tunes the whole process, so libkvcal does not use it.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

// `kind` is "auto", "cpu" or "cuda". With "auto", a GPU that is visible but cannot be used is an error.
Device *device_open(const char *kind, int local_rank, GError **error);
