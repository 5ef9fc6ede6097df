#include "cluster/transfer.h"

#include <xxhash.h>

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/waiting.h"
#include "kernels/arena.h"

enum { PIECE_BYTES = 8 << 20 };

static Device *linked; // NULL on the route through MPI
static void *piece;    // of its memory, for host bytes on their way

static struct {
    size_t bytes, largest;
    int messages;
    double seconds;
} gathered;

static bool all_manage(const char *failure, GError **error) {
    return cluster_agree(!failure || fail_run(error, "%s", failure), error);
}

static bool join(Device *device, GError **error) {
    const Link *link = device->link;
    LinkId id = {0};
    if (!all_manage(link->load(), error) || !all_manage(cluster_leads() ? link->make_id(device, &id) : NULL, error))
        return false;
    cluster_share(&id, sizeof id);
    if (!all_manage(link->join(device, &id, cluster_rank(), cluster_size()), error))
        return false;
    piece = device->ops.allocate(device, PIECE_BYTES);
    return all_manage(piece ? NULL : "the GPU is out of memory", error);
}

void transfer_open(Device *device, bool gpus_are_apart) {
    if (cluster_size() == 1 || !device->link)
        return;
    g_autoptr(GError) cause = NULL;
    if (!gpus_are_apart)
        log_detail("transfers: through MPI, since ranks share a GPU");
    else if (join(device, &cause))
        linked = device;
    else
        log_say("NCCL is not used (%s), so each rank reads the checkpoint and samples go through MPI.", cause->message);
    if (!linked)
        device->ops.release(device, g_steal_pointer(&piece));
}

void transfer_close(void) {
    if (gathered.messages)
        log_detail("samples: %zu bytes through %s in %d messages of at most %zu, in %.2f s", gathered.bytes,
                   linked ? "NCCL" : "MPI", gathered.messages, gathered.largest, gathered.seconds);
    if (linked)
        linked->ops.release(linked, g_steal_pointer(&piece));
    linked = NULL;
    gathered.messages = 0;
}

bool transfer_uses_nccl(void) {
    return linked != NULL;
}

// The others would wait for this rank for ever.
static void require(const char *failure) {
    if (failure)
        cluster_abort(g_strdup_printf("rank %d on %s: %s", cluster_rank(), g_get_host_name(), failure));
}

bool transfer_broadcast(void *memory, size_t bytes, const char *what, GError **error) {
    require(linked->link->broadcast(linked, memory, bytes, 0));
    uint64_t found = linked->ops.checksum(linked, memory, (int64_t)(bytes / sizeof found)), sent = found;
    cluster_share(&sent, sizeof sent);
    return cluster_agree(device_finish(linked, error) &&
                             (found == sent || fail_run(error, "%s arrived damaged from rank 0 through NCCL", what)),
                         error);
}

typedef struct {
    uint64_t bytes, checksum;
} Label;

static void send_through_gpu(const char *bytes, size_t size, int to) {
    for (size_t first = 0; first < size; first += PIECE_BYTES) {
        linked->ops.upload(linked, piece, bytes + first, MIN(PIECE_BYTES, size - first));
        require(linked->link->send(linked, piece, MIN(PIECE_BYTES, size - first), to));
    }
}

static void receive_through_gpu(char *bytes, size_t size, int from) {
    for (size_t first = 0; first < size; first += PIECE_BYTES) {
        require(linked->link->receive(linked, piece, MIN(PIECE_BYTES, size - first), from));
        linked->ops.download(linked, bytes + first, piece, MIN(PIECE_BYTES, size - first));
    }
}

static void send_to(const void *bytes, int size, int to) {
    if (linked) {
        send_through_gpu(bytes, size, to);
        return;
    }
    MPI_Request request;
    MPI_Isend(bytes, size, MPI_BYTE, to, TAG_GATHER, MPI_COMM_WORLD, &request);
    wait_asleep(&request);
}

static void receive_from(void *bytes, Label label, int from) {
    if (linked) {
        receive_through_gpu(bytes, label.bytes, from);
    } else {
        MPI_Request request;
        MPI_Irecv(bytes, (int)label.bytes, MPI_BYTE, from, TAG_GATHER, MPI_COMM_WORLD, &request);
        wait_asleep(&request);
    }
    if (XXH3_64bits(bytes, label.bytes) != label.checksum)
        require(g_strdup_printf("samples arrived damaged from rank %d through %s", from, linked ? "NCCL" : "MPI"));
}

GBytes *transfer_gather(const void *bytes, size_t size, int root) {
    if (cluster_size() == 1)
        return g_bytes_new(bytes, size);
    double started = clock_seconds();
    require(size > INT_MAX ? "one cell's samples exceed 2 GiB" : NULL);
    g_autofree Label *labels = gather_among(&(Label){size, XXH3_64bits(bytes, size)}, sizeof(Label), MPI_COMM_WORLD);
    size_t total = 0;
    for (int rank = 0; rank < cluster_size(); rank++) {
        size_t travels = rank == root ? 0 : labels[rank].bytes;
        total += cluster_rank() == root ? labels[rank].bytes : 0;
        gathered.bytes += travels;
        gathered.largest = MAX(gathered.largest, travels);
        gathered.messages += travels > 0;
    }
    if (cluster_rank() != root && size)
        send_to(bytes, (int)size, root);
    char *all = g_malloc(total), *place = all;
    for (int rank = 0; total && rank < cluster_size(); place += labels[rank++].bytes)
        if (labels[rank].bytes && rank == root)
            memcpy(place, bytes, size);
        else if (labels[rank].bytes)
            receive_from(place, labels[rank], rank);
    gathered.seconds += clock_seconds() - started;
    return g_bytes_new_take(all, total);
}
