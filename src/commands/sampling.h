// The capture phase: the fit windows go forwards and backwards across ranks, and each rank samples those that it ran.
#pragma once

#include "analysis/reservoir.h"
#include "analysis/sweep.h"
#include "cluster/cluster.h"
#include "commands/run.h"

// Collective, on the run's engine. Fills this rank's `reservoirs`, [cell], and gives each window's result from
// capture_window, to be freed with g_free.
void *sampling_run(Reservoir *reservoirs, Run *run, const Sweep *sweep, GError **error);

size_t sampling_result_bytes(const Run *run, const Sweep *sweep);

static inline int sampling_owner(int cell) {
    return cell % cluster_size();
}

// Collective. Afterwards a cell's owner has its whole sample, and no other rank has any of it.
void sampling_exchange(Reservoir *reservoirs, int cells);

// Frees the journal of the samples, once all that was made from them is saved.
void sampling_forget(const Run *run);
