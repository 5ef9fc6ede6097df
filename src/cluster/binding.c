#include "cluster/binding.h"

#include <omp.h>
#include <sched.h>

#include "base/log.h"
#include "cache/plugin.h"
#include "cluster/cluster.h"
#include "cluster/waiting.h"
#include "kernels/devices.h"

typedef struct {
    cpu_set_t cores;
    char device[sizeof((Device *)0)->name];
    guint visible_gpus; // a hash: ranks that see different GPUs do not share one
    int threads;
} Seat;

static Seat *gather_seats(const Seat *own, MPI_Comm ranks, int *count) {
    MPI_Comm_size(ranks, count);
    Seat *seats = g_new0(Seat, *count);
    MPI_Request request;
    MPI_Iallgather(own, sizeof *own, MPI_BYTE, seats, sizeof *own, MPI_BYTE, ranks, &request);
    wait_asleep(&request);
    return seats;
}

static int share_of_cores(const Seat *own, const Seat *neighbours, int count) {
    int sharers = 0;
    for (int i = 0; i < count; i++) {
        cpu_set_t common;
        CPU_AND(&common, &own->cores, &neighbours[i].cores);
        sharers += CPU_COUNT(&common) > 0;
    }
    return MAX(1, CPU_COUNT(&own->cores) / MAX(sharers, 1));
}

static bool check_and_log_seats(const Seat *own, bool is_gpu, GError **error) {
    int count, kinds[] = {is_gpu, !is_gpu};
    g_autofree Seat *seats = gather_seats(own, MPI_COMM_WORLD, &count);
    for (int rank = 0; rank < count; rank++)
        log_detail("rank %d: %s, %d threads", rank, seats[rank].device, seats[rank].threads);
    reduce_everywhere(kinds, 2, MPI_MAX);
    return !(kinds[0] && kinds[1]) ||
           fail_input(error, "some ranks see a GPU and some do not; give each rank one, or pass --device cpu");
}

bool binding_open(Binding *binding, const char *device, int threads, GError **error) {
    const char *visible = g_getenv("CUDA_VISIBLE_DEVICES");
    Seat own = {.visible_gpus = g_str_hash(visible ? visible : "")};
    sched_getaffinity(0, sizeof own.cores, &own.cores);
    MPI_Comm node;
    int local_rank, local_count;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local_rank);
    g_autofree Seat *neighbours = gather_seats(&own, node, &local_count);
    MPI_Comm_free(&node);

    // With binding on, OpenMP has pinned this thread to one core already, and only it knows the rest.
    bool openmp_decides = g_getenv("OMP_NUM_THREADS") || omp_get_proc_bind() != omp_proc_bind_false;
    own.threads = threads          ? threads
                  : openmp_decides ? omp_get_max_threads()
                                   : share_of_cores(&own, neighbours, local_count);
    omp_set_num_threads(own.threads);

    *binding = (Binding){.device = device_open(device, local_rank, error), .threads = own.threads};
    if (!cluster_agree(binding->device && plugin_check_device(binding->device->is_gpu, error), error) ||
        !binding->device)
        return false;
    int sharers = binding->device->is_gpu ? 0 : local_count;
    if (binding->device->is_gpu) {
        for (int i = 0; i < local_count; i++)
            sharers += neighbours[i].visible_gpus == own.visible_gpus;
        sharers = (int)divide_up(sharers, device_gpu_count());
    }
    // The least of all ranks, so that they plan alike.
    int mebibytes = (int)((binding->device->ops.free_bytes(binding->device) / MAX(sharers, 1)) >> 20);
    reduce_everywhere(&mebibytes, 1, MPI_MIN);
    binding->memory = (size_t)mebibytes << 20;
    g_strlcpy(own.device, binding->device->name, sizeof own.device);
    return check_and_log_seats(&own, binding->device->is_gpu, error);
}

void binding_clear(Binding *binding) {
    if (binding->device)
        binding->device->ops.close(binding->device);
    binding->device = NULL;
}
