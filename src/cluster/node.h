// The ranks of one node, and memory that they have in common.
#pragma once

#include "base/error.h"

// Collective over all ranks. Until then, and after node_leave, a rank is alone on its node.
void node_join(void);
void node_leave(void);

int node_rank(void);
int node_size(void);

// Collective over the node. Each of its ranks' `bytes`, by rank, to be freed with g_free.
void *node_gather(const void *own, int bytes);

// Collective over the node. Zeroed memory that all its ranks map; or NULL on all of them, with the cause. It has no
// name and lies in no file system, so /dev/shm does not limit it, and it goes with its last process however that ends.
GBytes *node_share_memory(size_t bytes, GError **error);
