// How much host memory this process and its neighbours can still take.
#pragma once

#include <stddef.h>

// The least of what the system has available and what each cgroup around this process leaves, v1 or v2. The page
// cache counts as free, since it gives way; swap does not. `root` is "/", or a folder that stands for it.
size_t host_memory_available(const char *root);
