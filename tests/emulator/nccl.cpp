// Stands in for NCCL between the processes of one machine, over local sockets that have no file. As there, joining
// waits for all ranks, a transfer runs in its stream's order, a send waits for its receive, and what goes wrong on the
// way shows only in ncclCommGetAsyncError.
//
// KVCAL_EMULATED_NCCL_FAULT is `broadcast` or `send`, to flip a bit of what the last rank receives that way; `join`, to
// fail in ncclCommInitRank; or `network`, to lose the last rank's connections.
#include <cstdio>
#include <cstdlib>
#include <nccl.h>
#include <random>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <vector>

#include "tests/emulator/emulator.h"

struct ncclComm {
    int rank;
    std::vector<int> sockets; // by rank
    ncclResult_t error;
};

enum Kind : int32_t { BROADCAST, SEND };

struct Header {
    Kind kind;
    int32_t device;
    uint64_t bytes;
};

static bool has_fault(const char *name) {
    const char *fault = getenv("KVCAL_EMULATED_NCCL_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static bool write_all(int socket, const void *from, size_t bytes) {
    ssize_t done = 0;
    for (size_t first = 0; first < bytes && (done >= 0 || errno == EINTR); first += std::max<ssize_t>(done, 0))
        done = send(socket, (const char *)from + first, bytes - first, MSG_NOSIGNAL);
    return done >= 0;
}

static bool read_all(int socket, void *to, size_t bytes) {
    ssize_t done = 1;
    for (size_t first = 0; first < bytes && (done > 0 || (done < 0 && errno == EINTR));
         first += std::max<ssize_t>(done, 0))
        done = recv(socket, (char *)to + first, bytes - first, 0);
    return done > 0;
}

const char *ncclGetErrorString(ncclResult_t result) {
    const char *texts[] = {"no error",
                           "unhandled cuda error",
                           "unhandled system error",
                           "internal error",
                           "invalid argument",
                           "invalid usage",
                           "remote process exited or there was a network error"};
    return texts[result];
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "kvcal-emulated-nccl-%d-%u", getpid(), std::random_device()());
    return ncclSuccess;
}

static sockaddr_un address_of(const ncclUniqueId &id, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", id.internal, rank);
    return address;
}

static int connect_to(sockaddr_un address) {
    constexpr int TRIES = 60000, SLEEP_US = 1000;
    int made = socket(AF_UNIX, SOCK_STREAM, 0);
    for (int tries = 0; made >= 0 && tries < TRIES; tries++, usleep(SLEEP_US))
        if (connect(made, (sockaddr *)&address, sizeof address) == 0)
            return made;
    close(made);
    return -1;
}

// Each rank calls those below it, and is called by those above.
static bool connect_all(ncclComm &comm, const ncclUniqueId &id, int listener) {
    int ranks = (int)comm.sockets.size();
    sockaddr_un own = address_of(id, comm.rank);
    bool sound = listener >= 0 && bind(listener, (sockaddr *)&own, sizeof own) == 0 && listen(listener, ranks) == 0;
    for (int peer = 0; sound && peer < comm.rank; peer++)
        sound = (comm.sockets[peer] = connect_to(address_of(id, peer))) >= 0 &&
                write_all(comm.sockets[peer], &comm.rank, sizeof comm.rank);
    for (int left = ranks - 1 - comm.rank, peer = 0; sound && left > 0; left--) {
        int caller = accept(listener, nullptr, nullptr);
        sound = caller >= 0 && read_all(caller, &peer, sizeof peer) && peer > comm.rank && peer < ranks;
        if (sound)
            comm.sockets[peer] = caller;
    }
    return sound;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    if (rank < 0 || rank >= ranks || !id.internal[0])
        return ncclInvalidArgument;
    *comm = new ncclComm{rank, std::vector<int>(ranks, -1), ncclSuccess};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    bool sound = connect_all(**comm, id, listener) && !has_fault("join");
    close(listener);
    if (sound)
        return ncclSuccess;
    ncclCommAbort(*comm);
    *comm = nullptr;
    return ncclSystemError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    for (int socket : comm->sockets)
        close(socket);
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return ncclCommAbort(comm);
}

// The receiver speaks first. NCCL would hang or write out of bounds where this says "invalid usage".
static ncclResult_t give(const ncclComm &comm, int peer, Header own, const void *from) {
    Header asked;
    if (!read_all(comm.sockets[peer], &asked, sizeof asked))
        return ncclRemoteError;
    if (asked.kind != own.kind || asked.bytes != own.bytes || asked.device == own.device)
        return ncclInvalidUsage;
    return write_all(comm.sockets[peer], from, own.bytes) ? ncclSuccess : ncclRemoteError;
}

static ncclResult_t take(const ncclComm &comm, int peer, Header own, void *to) {
    bool is_last = comm.rank + 1 == (int)comm.sockets.size();
    if ((is_last && has_fault("network")) || !write_all(comm.sockets[peer], &own, sizeof own) ||
        !read_all(comm.sockets[peer], to, own.bytes))
        return ncclRemoteError;
    if (is_last && own.bytes && has_fault(own.kind == BROADCAST ? "broadcast" : "send"))
        ((unsigned char *)to)[own.bytes / 2] ^= 1;
    return ncclSuccess;
}

static ncclResult_t start(ncclComm_t comm, int peer, const void *memory, size_t bytes, cudaStream_t stream,
                          const std::function<ncclResult_t()> &transfer) {
    if (!comm || peer < 0 || peer >= (int)comm->sockets.size() || (bytes && !stream->holds(memory, bytes)))
        return ncclInvalidArgument;
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the stream takes the function
    cudaError_t status = stream->enqueue([=] { comm->error = comm->error ? comm->error : transfer(); });
    return status == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    Header own = {BROADCAST, stream->device(), count};
    return start(comm, root, to, count, stream, [=] {
        if (comm->rank != root)
            return take(*comm, root, own, to);
        ncclResult_t status = ncclSuccess;
        for (int peer = 0; peer < (int)comm->sockets.size() && !status; peer++)
            status = peer == root ? ncclSuccess : give(*comm, peer, own, from);
        std::copy_n((const char *)from, from == to ? 0 : count, (char *)to);
        return status;
    });
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t stream) {
    return start(comm, peer, from, count, stream,
                 [=] { return give(*comm, peer, {SEND, stream->device(), count}, from); });
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t stream) {
    return start(comm, peer, to, count, stream, [=] { return take(*comm, peer, {SEND, stream->device(), count}, to); });
}
