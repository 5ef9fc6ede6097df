#include "cluster/binding.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include "base/host_limits.h"
#include "base/log.h"
#include "cache/plugin.h"
#include "cluster/cluster.h"
#include "cluster/node.h"
#include "cluster/transfer.h"
#include "cluster/waiting.h"
#include "kernels/devices.h"

typedef struct {
    cpu_set_t cores;
    char device[sizeof((Device *)0)->name], host[HOST_NAME_MAX + 1];
    int threads;
} Seat;

// 0 if it is not set.
static int count_in(const char *variable) {
    const char *text = g_getenv(variable);
    return text ? (int)MIN(g_ascii_strtoull(text, NULL, 10), G_MAXINT) : 0;
}

// `part` is a file of the parent process under /proc.
static bool parent_has(const char *part, const char *const *words) {
    g_autofree char *path = g_strdup_printf("/proc/%d/%s", (int)getppid(), part), *content = NULL;
    size_t size;
    for (bool is_read = g_file_get_contents(path, &content, &size, NULL); is_read && *words; words++)
        if (memmem(content, size, *words, strlen(*words)))
            return true;
    return false;
}

// Open MPI 5 passes on neither its flags nor its settings, so they can be seen only on the node of mpirun, which it
// calls prterun.
static bool prterun_was_left_to_choose(void) {
    static const char *const name[] = {"prterun", NULL};
    static const char *const flags[] = {"-bind-to", "-map-by", "-cpu-",  "-cpus-per",
                                        "rankfile", "hwloc_",  "rmaps_", NULL};
    static const char *const settings[] = {"PRTE_MCA_hwloc_", "PRTE_MCA_rmaps_default_mapping_policy=", NULL};
    return g_getenv("PRTE_LAUNCHED") && parent_has("comm", name) && !parent_has("cmdline", flags) &&
           !parent_has("environ", settings);
}

void binding_take_idle_cores(void) {
    static const char *const requests[] = {"OMPI_MCA_hwloc_base_", "OMPI_MCA_rmaps_base_mapping_policy=",
                                           "OMPI_MCA_rmaps_rank_file_path=", "OMPI_MCA_orte_rankfile="};
    for (char **setting = environ; *setting; setting++)
        for (size_t i = 0; i < G_N_ELEMENTS(requests); i++)
            if (g_str_has_prefix(*setting, requests[i]))
                return;
    cpu_set_t own, launchers;
    int neighbours = count_in("OMPI_COMM_WORLD_LOCAL_SIZE");
    bool by_default = count_in("OMPI_MCA_orte_bound_at_launch") || prterun_was_left_to_choose();
    if (by_default && omp_get_proc_bind() == omp_proc_bind_false && sched_getaffinity(0, sizeof own, &own) == 0 &&
        sched_getaffinity(getppid(), sizeof launchers, &launchers) == 0 &&
        CPU_COUNT(&own) < CPU_COUNT(&launchers) / MAX(neighbours, 1))
        sched_setaffinity(0, sizeof launchers, &launchers);
}

static int share_of_cores(const Seat *own, const Seat *neighbours, int count) {
    int sharers = 0;
    for (int i = 0; i < count; i++) {
        cpu_set_t common;
        CPU_AND(&common, &own->cores, &neighbours[i].cores);
        sharers += CPU_COUNT(&common) > 0;
    }
    // Neither a CPU quota nor every Slurm binds a job to the cores that it grants.
    int share = CPU_COUNT(&own->cores) / MAX(sharers, 1), granted = count_in("SLURM_CPUS_ON_NODE");
    int allowed = host_core_quota("/");
    allowed = granted ? MIN(allowed, granted) : allowed;
    return MAX(1, MIN(share, allowed / count));
}

static bool check_and_log_seats(const Seat *own, bool is_gpu, GError **error) {
    int kinds[] = {is_gpu, !is_gpu};
    g_autofree Seat *seats = gather_among(own, sizeof *own, MPI_COMM_WORLD);
    for (int rank = 0; rank < cluster_size(); rank++)
        log_detail("rank %d: %s, %d threads on %d cores of %s", rank, seats[rank].device, seats[rank].threads,
                   CPU_COUNT(&seats[rank].cores), seats[rank].host);
    reduce_everywhere(kinds, 2, MPI_MAX);
    return !(kinds[0] && kinds[1]) ||
           fail_input(error, "some ranks see a GPU and some do not; give each rank one, or pass --device cpu");
}

// Ranks on CPUs are taken to share one device for each node.
static int count_device_sharers(const Device *device) {
    g_autofree char *uuids = node_gather(device->uuid, sizeof device->uuid);
    int sharers = 0;
    for (int rank = 0; rank < node_size(); rank++)
        sharers += memcmp(uuids + rank * sizeof device->uuid, device->uuid, sizeof device->uuid) == 0;
    return sharers;
}

static bool can_share_weights(const Device *device) {
    if (device->is_gpu || node_size() == 1)
        return false;
    g_autoptr(GError) cause = NULL;
    g_autoptr(GBytes) trial = node_share_memory(1, &cause);
    if (!trial)
        log_say("Each rank keeps its own weights, since %s.", cause->message);
    return trial != NULL;
}

static void share_memory(Binding *binding) {
    Device *device = binding->device;
    int sharers = count_device_sharers(device), most_sharers = sharers;
    reduce_everywhere(&most_sharers, 1, MPI_MAX);
    transfer_open(device, most_sharers == 1);
    binding->shares_weights = can_share_weights(device);
    int least[] = {(int)((device->ops.free_bytes(device) / MAX(sharers, 1)) >> 20),
                   (int)((host_memory_available("/") / node_size()) >> 20), binding->shares_weights ? node_size() : 1};
    reduce_everywhere(least, G_N_ELEMENTS(least), MPI_MIN);
    binding->memory = (size_t)least[0] << 20;
    binding->host_memory = (size_t)least[1] << 20;
    binding->weight_sharers = least[2];
}

bool binding_open(Binding *binding, const char *device, int threads, GError **error) {
    Seat own = {0};
    sched_getaffinity(0, sizeof own.cores, &own.cores);
    g_strlcpy(own.host, g_get_host_name(), sizeof own.host);
    node_join();
    g_autofree Seat *neighbours = node_gather(&own, sizeof own);

    // With binding on, OpenMP has pinned this thread to one core already, and only it knows the rest.
    bool openmp_decides = g_getenv("OMP_NUM_THREADS") || omp_get_proc_bind() != omp_proc_bind_false;
    own.threads = threads          ? threads
                  : openmp_decides ? omp_get_max_threads()
                                   : share_of_cores(&own, neighbours, node_size());
    omp_set_num_threads(own.threads);

    *binding = (Binding){.device = device_open(device, node_rank(), error), .threads = own.threads};
    if (!cluster_agree(binding->device && plugin_check_device(binding->device->is_gpu, error), error) ||
        !binding->device)
        return false;
    g_strlcpy(own.device, binding->device->name, sizeof own.device);
    if (!check_and_log_seats(&own, binding->device->is_gpu, error))
        return false;
    share_memory(binding);
    return true;
}

void binding_clear(Binding *binding) {
    transfer_close();
    node_leave();
    if (binding->device)
        binding->device->ops.close(binding->device);
    binding->device = NULL;
}
