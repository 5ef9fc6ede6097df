// Open MPI's own waits take a whole core, which on a shared node is another rank's.
#pragma once

#include <mpi.h>

enum { TAG_ASK, TAG_TASK, TAG_PIECES, TAG_GATHER };

void wait_asleep(MPI_Request *request);
void broadcast(void *bytes, size_t size, int root);
void reduce_everywhere(int *values, int count, MPI_Op op);

// Every rank's `size` bytes, by rank, to be freed with g_free.
void *gather_among(const void *own, int size, MPI_Comm ranks);
