// The CPU devices: the plain one, whose ops are every other device's oracle, and the tuned ones.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

typedef struct {
    const char *name;
    bool (*runs_here)(void);
    void (*install)(Device *device); // replaces slots of the plain device
} CpuPath;

// Fastest first, ending with NULL.
extern const CpuPath *const cpu_paths[];

// The plain device if `path` is NULL.
Device *cpu_open(const CpuPath *path);

// Or the path that KVCAL_CPU_PATH names.
Device *cpu_open_fastest(GError **error);

// For tuned ops: memory that lasts until the next call. NULL, with the device failed, if there is none.
void *cpu_scratch(Device *device, size_t bytes);
