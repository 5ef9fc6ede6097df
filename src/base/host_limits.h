// What this process and its neighbours may take of the host, within the cgroups around it, v1 or v2.
// `root` is "/", or a folder that stands for it.
#pragma once

#include <stddef.h>

// The page cache counts as free, since it gives way; swap does not.
size_t host_memory_available(const char *root);

// As `docker --cpus` sets it, in whole cores from 1 up; INT_MAX if there is none.
int host_core_quota(const char *root);
