// Transfers from one rank's GPU to another's. Each call waits without spinning, and gives its failure or NULL.
#pragma once

#include <stddef.h>

typedef struct Device Device;

typedef struct {
    char bytes[128];
} LinkId;

typedef struct {
    // Finds the library. Nothing else needs it, so a node without it can still use a GPU.
    const char *(*load)(void);
    // One rank makes the id, and all join with it, each on a GPU of its own. Closing the device leaves.
    const char *(*make_id)(Device *device, LinkId *id);
    const char *(*join)(Device *device, const LinkId *id, int rank, int ranks);
    // The memory is the device's, and both ends name the same number of bytes.
    const char *(*broadcast)(Device *device, void *memory, size_t bytes, int root);
    const char *(*send)(Device *device, const void *memory, size_t bytes, int to);
    const char *(*receive)(Device *device, void *memory, size_t bytes, int from);
} Link;
