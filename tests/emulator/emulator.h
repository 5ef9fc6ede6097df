// What the emulator's parts share. Host threads take turns in it.
#pragma once

#include <cuda_runtime.h>
#include <mutex>

// All that the stand-in for NCCL, which is another library, needs of the emulator.
struct Stream {
    virtual ~Stream() = default;
    virtual int device() const = 0;
    virtual bool holds(const void *start, size_t bytes) const = 0;
    virtual cudaError_t enqueue(std::function<void()> work) = 0;
};

namespace emulator {

constexpr int WARP = 32, THREADS_MAX = 1024;
constexpr int POISON = 0xFF; // a NaN in every type
constexpr size_t SHARED_BYTES_MAX = 227 << 10, SM_86_SHARED_BYTES = 99 << 10;

// runtime.cpp

[[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn();

int64_t setting(const char *variable, int64_t otherwise);

// As on a GPU, the first fault ends all work for good, and every later call reports it. In a kernel it does not return.
void fault(const char *reason);
cudaError_t fault_status();

// Work runs as late as it may: when the host waits for its own stream.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
void run_all_queued();

// memory.cpp

// Closed but while queued work runs, so that a host that touches it crashes.
void open_device_memory(bool open);
bool is_device_memory(const void *start, size_t bytes);
bool is_pinned_memory(const void *start);
uint64_t allocation_count();

// threads.cpp

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread);
void abandon_running_kernel();
void check_shared_chunk(const void *chunk); // of 16 bytes

// Other threads run meanwhile.
void wait_until(const std::function<bool()> &condition);

// hopper.cpp

void check_block_is_idle();

} // namespace emulator
