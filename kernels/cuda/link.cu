// The link between GPUs, over NCCL. The library is opened by name, so that the plug-in loads where it is missing.
#include "kernels/cuda/gpu.cuh"

#ifdef NCCL_LIBRARY
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#define NCCL_FUNCTIONS(each)                                                                                           \
    each(ncclGetErrorString) each(ncclGetUniqueId) each(ncclCommInitRank) each(ncclCommGetAsyncError)                  \
        each(ncclCommAbort) each(ncclCommDestroy) each(ncclBroadcast) each(ncclSend) each(ncclRecv)

static struct {
#define DECLARE(name) decltype(&::name) name; // NOLINT(bugprone-macro-parentheses): a member's name
    NCCL_FUNCTIONS(DECLARE)
} nccl;

static char failure[256];

static const char *describe(const char *what, const char *reason) {
    snprintf(failure, sizeof failure, "%s: %s", what, reason);
    return failure;
}

static const char *check(const char *what, ncclResult_t status) {
    return status == ncclSuccess ? nullptr : describe(what, nccl.ncclGetErrorString(status));
}

static const char *load() {
    const char *named = getenv("KVCAL_NCCL_LIBRARY");
    if (named && !*named)
        return "KVCAL_NCCL_LIBRARY is empty";
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the user names the library
    void *library = dlopen(named ? named : NCCL_LIBRARY, RTLD_NOW);
#define FIND(name) &&(nccl.name = (decltype(nccl.name))dlsym(library, #name))
    return library NCCL_FUNCTIONS(FIND) ? nullptr : describe("dlopen", dlerror());
}

static_assert(sizeof(LinkId) == sizeof(ncclUniqueId));

static const char *make_id(Device *device, LinkId *id) {
    gpu_enter(device);
    ncclUniqueId made = {};
    ncclResult_t status = nccl.ncclGetUniqueId(&made);
    memcpy(id, &made, sizeof made);
    return check("ncclGetUniqueId", status);
}

static const char *join(Device *device, const LinkId *id, int rank, int ranks) {
    Gpu &gpu = gpu_enter(device);
    ncclUniqueId given;
    memcpy(&given, id, sizeof given);
    ncclComm_t made = nullptr;
    ncclResult_t status = nccl.ncclCommInitRank(&made, ranks, given, rank);
    gpu.peers = status == ncclSuccess ? made : nullptr;
    return check("ncclCommInitRank", status);
}

// A transfer that the network has lost never ends, and only the communicator knows. So the stream is polled.
static const char *await(Gpu &gpu, const char *what, ncclResult_t status) {
    constexpr int SLEEP_US = 50;
    for (cudaError_t progress = cudaErrorNotReady; status == ncclSuccess && progress == cudaErrorNotReady;) {
        progress = cudaStreamQuery(gpu.stream);
        ncclResult_t asked = nccl.ncclCommGetAsyncError(gpu.peers, &status);
        status = asked == ncclSuccess ? status : asked;
        if (progress == cudaErrorNotReady) {
            cudaGetLastError(); // or cuBLASLt might take it for its own
            usleep(SLEEP_US);
        }
    }
    if (status == ncclSuccess)
        return gpu_finish(&gpu);
    nccl.ncclCommAbort(gpu.peers);
    gpu.peers = nullptr;
    return check(what, status);
}

static const char *broadcast(Device *device, void *memory, size_t bytes, int root) {
    Gpu &gpu = gpu_enter(device);
    return await(gpu, "ncclBroadcast",
                 nccl.ncclBroadcast(memory, memory, bytes, ncclUint8, root, gpu.peers, gpu.stream));
}

static const char *send(Device *device, const void *memory, size_t bytes, int to) {
    Gpu &gpu = gpu_enter(device);
    return await(gpu, "ncclSend", nccl.ncclSend(memory, bytes, ncclUint8, to, gpu.peers, gpu.stream));
}

static const char *receive(Device *device, void *memory, size_t bytes, int from) {
    Gpu &gpu = gpu_enter(device);
    return await(gpu, "ncclRecv", nccl.ncclRecv(memory, bytes, ncclUint8, from, gpu.peers, gpu.stream));
}

const Link gpu_link = {load, make_id, join, broadcast, send, receive};

void gpu_leave_peers(Gpu &gpu) {
    if (gpu.peers)
        nccl.ncclCommDestroy(gpu.peers);
}
#else
static const char *load() {
    return "the CUDA plug-in was built without nccl.h";
}

const Link gpu_link = {load, nullptr, nullptr, nullptr, nullptr, nullptr};

void gpu_leave_peers(Gpu &) {
}
#endif
