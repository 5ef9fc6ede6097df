// Devices, streams, events and launches.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "tests/emulator/emulator.h"

using namespace emulator;

struct Queue : Stream {
    int owner;
    std::deque<std::function<void()>> waiting;
    uint64_t done = 0, waits = 0;
    bool was_polled = false;

    explicit Queue(int owner) : owner(owner) {
    }
    int device() const override {
        return owner;
    }
    bool holds(const void *start, size_t bytes) const override {
        return is_device_memory(start, bytes);
    }
    cudaError_t enqueue(std::function<void()> work) override;
    uint64_t given() const {
        return done + waiting.size();
    }
};

struct Event {
    Queue *queue;
    uint64_t work_before;
};

static const char *first_fault;
static thread_local int current_device;
static std::set<Queue *> queues;
static std::map<const void *, size_t> allowed_shared_bytes;

std::unique_lock<std::recursive_mutex> emulator::take_turn() {
    static std::recursive_mutex turn;
    return std::unique_lock(turn);
}

int64_t emulator::setting(const char *variable, int64_t otherwise) {
    const char *value = getenv(variable);
    return value ? strtoll(value, nullptr, 10) : otherwise;
}

void emulator::fault(const char *reason) {
    first_fault = first_fault ? first_fault : reason;
    abandon_running_kernel();
}

cudaError_t emulator::fault_status() {
    return first_fault ? cudaErrorLaunchFailure : cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    const char *texts[] = {"no error",
                           "invalid argument",
                           "out of memory",
                           "invalid launch configuration",
                           "invalid device ordinal",
                           "the stream belongs to another GPU than the thread's current one",
                           "no CUDA-capable device is detected",
                           "device not ready",
                           first_fault};
    return texts[error];
}

cudaError_t cudaGetLastError() {
    return fault_status();
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = setting("KVCAL_EMULATED_GPUS", 1);
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

static bool device_exists(int device) {
    int count;
    return cudaGetDeviceCount(&count) == cudaSuccess && device >= 0 && device < count;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    int capability = setting("KVCAL_EMULATED_SM", 86);
    snprintf(properties->name, sizeof properties->name, "emulated GPU %d", device);
    properties->uuid = {{1, (char)device}};
    properties->major = capability / 10;
    properties->minor = capability % 10;
    return device_exists(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return device_exists(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

static cudaError_t run_until(Queue &queue, uint64_t count) {
    if (queue.done < count) {
        open_device_memory(true);
        for (; queue.done < count; queue.done++, queue.waiting.pop_front())
            if (!first_fault)
                queue.waiting.front()();
        open_device_memory(false);
    }
    return fault_status();
}

void emulator::run_all_queued() {
    for (Queue *queue : queues)
        cudaStreamSynchronize(queue);
}

cudaError_t Queue::enqueue(std::function<void()> work) {
    constexpr size_t QUEUE_LIMIT = 1024;
    auto turn = take_turn();
    if (owner != current_device)
        return cudaErrorInvalidResourceHandle;
    if (waiting.size() == QUEUE_LIMIT)
        run_until(*this, given());
    waiting.push_back(std::move(work));
    was_polled = false;
    return fault_status();
}

cudaError_t emulator::enqueue(cudaStream_t stream, std::function<void()> work) {
    return stream->enqueue(std::move(work));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    auto turn = take_turn();
    *stream = *queues.insert(new Queue(current_device)).first;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    auto turn = take_turn();
    Queue &queue = *static_cast<Queue *>(stream);
    queue.waits += !queue.waiting.empty();
    return run_until(queue, queue.given());
}

// Work is never finished the first time that the host asks.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    auto turn = take_turn();
    Queue &queue = *static_cast<Queue *>(stream);
    return queue.waiting.empty() || std::exchange(queue.was_polled, true) ? cudaStreamSynchronize(stream)
                                                                          : cudaErrorNotReady;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    auto turn = take_turn();
    Queue *queue = static_cast<Queue *>(stream);
    if (setting("KVCAL_EMULATED_COUNTS", 0))
        fprintf(stderr, "a stream had %lu launches and %lu waits; the process had %lu allocations\n", queue->given(),
                queue->waits, allocation_count());
    queues.erase(queue);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new Event{nullptr, 0};
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    auto turn = take_turn();
    event->queue = static_cast<Queue *>(stream);
    event->work_before = event->queue->given();
    return fault_status();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    auto turn = take_turn();
    return event->queue ? run_until(*event->queue, event->work_before) : fault_status();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    auto [device, host] = kind == cudaMemcpyHostToDevice ? std::pair<const void *, const void *>(to, from)
                                                         : std::pair<const void *, const void *>(from, to);
    if (bytes == 0)
        return fault_status();
    if (!is_device_memory(device, bytes) || is_device_memory(host, 1))
        return cudaErrorInvalidValue;
    cudaError_t status = enqueue(stream, [=] { memcpy(to, from, bytes); });
    return status != cudaSuccess || is_pinned_memory(host) ? status : cudaStreamSynchronize(stream);
}

cudaError_t emulator::allow_shared_bytes(const void *kernel, int bytes) {
    auto turn = take_turn();
    if ((size_t)bytes > (setting("KVCAL_EMULATED_SM", 86) == 90 ? SHARED_BYTES_MAX : SM_86_SHARED_BYTES))
        return cudaErrorInvalidValue;
    allowed_shared_bytes[kernel] = bytes;
    return cudaSuccess;
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const void *kernel, std::function<void()> thread) {
    auto turn = take_turn();
    auto within = [](unsigned count, unsigned most) { return count >= 1 && count <= most; };
    dim3 grid = config.gridDim, block = config.blockDim;
    if (!within(grid.x, INT32_MAX) || !within(grid.y, 65535) || !within(grid.z, 65535) || !within(block.x, 1024))
        return cudaErrorInvalidConfiguration;
    if (config.dynamicSmemBytes > allowed_shared_bytes.try_emplace(kernel, 48 << 10).first->second)
        return cudaErrorInvalidValue;
    if (block.x % WARP != 0 || block.y != 1 || block.z != 1)
        fault("only blocks of whole warps in one dimension are emulated");
    return enqueue(config.stream, [config, thread = std::move(thread)] { run_grid(config, thread); });
}
