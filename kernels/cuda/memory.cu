#include "kernels/cuda/gpu.cuh"

const char *gpu_finish(Device *device) {
    Gpu &gpu = gpu_enter(device);
    return CHECKED(gpu, cudaStreamSynchronize, gpu.stream) ? nullptr : gpu.failure;
}

void gpu_free_spare(Gpu &gpu) {
    for (auto [bytes, memory] : gpu.spare)
        CHECKED(gpu, cudaFree, memory);
    gpu.spare.clear();
}

// The next window or cell wants the blocks of the last, and the driver is slow to map and unmap them. Any other size
// frees all that is spare, so the peak is what it would be without them.
void *gpu_allocate(Device *device, size_t bytes) {
    Gpu &gpu = gpu_enter(device);
    if (auto block = gpu.spare.extract(bytes))
        return gpu.held.emplace(block.mapped(), bytes).first->first;
    gpu_free_spare(gpu);
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError(); // or cuBLASLt would take it for its own
    else
        gpu_check(gpu, "cudaMalloc", status);
    return status == cudaSuccess ? gpu.held.emplace(memory, bytes).first->first : nullptr;
}

void gpu_release(Device *device, void *memory) {
    if (!memory)
        return;
    Gpu &gpu = gpu_enter(device);
    gpu_finish(device); // the loader's stream may be the next to write there
    gpu.spare.emplace(gpu.held.extract(memory).mapped(), memory);
}

void gpu_download(Device *device, void *host_to, const void *from, size_t bytes) {
    Gpu &gpu = gpu_enter(device);
    CHECKED(gpu, cudaMemcpyAsync, host_to, from, bytes, cudaMemcpyDeviceToHost, gpu.stream);
    gpu_finish(device);
}

size_t gpu_free_bytes(Device *device) {
    size_t available = 0, total = 0;
    gpu_free_spare(gpu_enter(device));
    CHECKED(gpu_enter(device), cudaMemGetInfo, &available, &total);
    return available;
}
