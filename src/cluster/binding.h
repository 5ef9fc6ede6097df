// Gives each rank its share of its node: a GPU or CPU path, threads and memory.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

typedef struct {
    Device *device;
    int threads;
    bool shares_weights; // this node's CPU ranks can hold one copy of them
    // These are the least of all ranks, so that they plan alike.
    size_t memory, host_memory; // a rank's share of what is free on its device and its node
    int weight_sharers;
} Binding;

// Before any thread starts. Undoes mpirun's default of one core a rank if that leaves cores idle. A binding that the
// user asked for stays.
void binding_take_idle_cores(void);

// Collective. `device` is "auto", "cpu" or "cuda"; `threads` is 0 for the rank's share of the cores.
bool binding_open(Binding *binding, const char *device, int threads, GError **error);
void binding_clear(Binding *binding);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Binding, binding_clear)
