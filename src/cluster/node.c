#include "cluster/node.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cluster/waiting.h"

static MPI_Comm node;
static int rank, size = 1;

void node_join(void) {
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &rank);
    MPI_Comm_size(node, &size);
}

void node_leave(void) {
    if (node && node != MPI_COMM_NULL)
        MPI_Comm_free(&node);
    rank = 0;
    size = 1;
}

int node_rank(void) {
    return rank;
}

int node_size(void) {
    return size;
}

void *node_gather(const void *own, int bytes) {
    return gather_among(own, bytes, node);
}

// How another process finds the first rank's file.
typedef struct {
    pid_t process;
    int descriptor;
    struct stat status;
} Offer;

// These give a descriptor, or -1 and errno.
static int make_file(Offer *offer, size_t bytes) {
    struct rlimit limit;
    // A limit on the size of files holds for this one too, and would end the process with a signal.
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        errno = EFBIG;
        return -1;
    }
    int descriptor = memfd_create("kvcal-weights", MFD_CLOEXEC);
    if (descriptor >= 0 && (ftruncate(descriptor, (off_t)bytes) != 0 || fstat(descriptor, &offer->status) != 0)) {
        close(descriptor);
        descriptor = -1;
    }
    offer->process = getpid();
    return offer->descriptor = descriptor;
}

// In a container of its own, that process number would be another's.
static int open_offered(const Offer *offer) {
    g_autofree char *path = g_strdup_printf("/proc/%d/fd/%d", offer->process, offer->descriptor);
    struct stat found;
    if (stat(path, &found) != 0)
        return -1;
    errno = ENOENT;
    return found.st_dev == offer->status.st_dev && found.st_ino == offer->status.st_ino ? open(path, O_RDWR | O_CLOEXEC)
                                                                                        : -1;
}

typedef struct {
    void *start;
    size_t bytes;
} Mapping;

static void unmap(void *pointer) {
    g_autofree Mapping *mapping = pointer;
    munmap(mapping->start, mapping->bytes);
}

GBytes *node_share_memory(size_t bytes, GError **error) {
    Offer offer = {.descriptor = -1};
    int descriptor = rank == 0 ? make_file(&offer, bytes) : -1;
    int failure = rank == 0 && descriptor < 0 ? errno : 0;
    g_autofree Offer *offers = node_gather(&offer, sizeof offer);
    if (rank != 0 && offers->descriptor >= 0) {
        descriptor = open_offered(offers);
        failure = descriptor < 0 ? errno : 0;
    }
    g_autoptr(GBytes) memory = NULL;
    void *start = descriptor < 0 ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start != MAP_FAILED) {
        madvise(start, bytes, MADV_HUGEPAGE);
        memory = g_bytes_new_with_free_func(start, bytes, unmap, g_memdup2(&(Mapping){start, bytes}, sizeof(Mapping)));
    } else if (descriptor >= 0) {
        failure = errno;
    }
    // The first rank's descriptor must last until all have opened it.
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &failure, 1, MPI_INT, MPI_MAX, node, &request);
    wait_asleep(&request);
    if (descriptor >= 0)
        close(descriptor);
    if (!failure)
        return g_steal_pointer(&memory);
    error_set(error, EXIT_FAILED, "the ranks on %s cannot share memory: %s", g_get_host_name(), g_strerror(failure));
    return NULL;
}
