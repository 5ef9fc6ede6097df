// The ranks of a job. Until cluster_start, and if it is never called, there is one rank and no MPI.
// Every function that takes more than one rank's word is collective, and waits without spinning.
#pragma once

#include "base/error.h"

// Whether mpirun or srun started this process.
bool cluster_was_launched(void);

void cluster_start(void);
void cluster_stop(void);

int cluster_rank(void);
int cluster_size(void);

static inline bool cluster_leads(void) {
    return cluster_rank() == 0;
}

// True if `succeeded` holds on all ranks. Otherwise every rank gets the error of the lowest one that failed.
bool cluster_agree(bool succeeded, GError **error);

bool cluster_any(bool own);
void cluster_sum(int *values, int count);

// Rank 0's value replaces the others'. A text may be NULL.
void cluster_share(void *bytes, size_t count);
void cluster_share_text(char **text);
void cluster_share_array(GArray *array);

void cluster_share_from(int root, void *bytes, size_t count);

// Moves an array of GByteArray, or NULL, from rank `from` to rank 0. Only those two wait; all others get NULL, as does
// `from` unless it is rank 0.
GPtrArray *cluster_hand_in(GPtrArray *pieces, int from);

// For a failure that the other ranks cannot be told of: prints it and ends the job.
_Noreturn void cluster_abort(const char *message);
