// Bulk transfers between phases, all collective and checksummed. They go through NCCL if every rank has a GPU of its
// own, and otherwise through MPI.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

// Chooses the route, and says why if several GPUs must do without NCCL. The device must last until transfer_close.
void transfer_open(Device *device, bool gpus_are_apart);
void transfer_close(void);

bool transfer_uses_nccl(void);

// Only with NCCL: rank 0's device memory replaces the others'. `bytes` is a multiple of 8.
bool transfer_broadcast(void *memory, size_t bytes, const char *what, GError **error);

// On rank `root`, all ranks' host bytes one after another; elsewhere nothing. Damage on the way ends the job.
GBytes *transfer_gather(const void *bytes, size_t size, int root);
