#include "cluster/waiting.h"

#include <glib.h>

#include "cluster/cluster.h"

void wait_asleep(MPI_Request *request) {
    enum { EAGER_TESTS = 100, LONGEST_SLEEP_US = 2000 };
    for (int done = 0, tests = 0; MPI_Request_get_status(*request, &done, MPI_STATUS_IGNORE), !done;) {
        tests = MIN(tests + 1, EAGER_TESTS + LONGEST_SLEEP_US);
        if (tests > EAGER_TESTS)
            g_usleep(MIN(20 * (tests - EAGER_TESTS), LONGEST_SLEEP_US));
    }
    MPI_Wait(request, MPI_STATUS_IGNORE);
}

void broadcast(void *bytes, size_t size, int root) {
    const size_t most = 1 << 30; // MPI counts are ints
    for (size_t first = 0; first < size && cluster_size() > 1; first += most) {
        MPI_Request request;
        MPI_Ibcast((char *)bytes + first, (int)MIN(most, size - first), MPI_BYTE, root, MPI_COMM_WORLD, &request);
        wait_asleep(&request);
    }
}

void reduce_everywhere(int *values, int count, MPI_Op op) {
    if (cluster_size() == 1)
        return;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, op, MPI_COMM_WORLD, &request);
    wait_asleep(&request);
}

void *gather_among(const void *own, int size, MPI_Comm ranks) {
    int count;
    MPI_Comm_size(ranks, &count);
    void *all = g_malloc0_n(count, size);
    MPI_Request request;
    MPI_Iallgather(own, size, MPI_BYTE, all, size, MPI_BYTE, ranks, &request);
    wait_asleep(&request);
    return all;
}
