#include "kernels/cuda/gpu.cuh"

const char *gpu_finish(Device *device) {
    Gpu &gpu = gpu_enter(device);
    return CHECKED(gpu, cudaStreamSynchronize, gpu.stream) ? nullptr : gpu.failure;
}

void *gpu_allocate(Device *device, size_t bytes) {
    Gpu &gpu = gpu_enter(device);
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError(); // or cuBLASLt would take it for its own
    else
        gpu_check(gpu, "cudaMalloc", status);
    return status == cudaSuccess ? memory : nullptr;
}

void gpu_release(Device *device, void *memory) {
    if (!memory)
        return;
    gpu_finish(device);
    CHECKED(gpu_enter(device), cudaFree, memory);
}

void gpu_download(Device *device, void *host_to, const void *from, size_t bytes) {
    Gpu &gpu = gpu_enter(device);
    CHECKED(gpu, cudaMemcpyAsync, host_to, from, bytes, cudaMemcpyDeviceToHost, gpu.stream);
    gpu_finish(device);
}

size_t gpu_free_bytes(Device *device) {
    size_t available = 0, total = 0;
    CHECKED(gpu_enter(device), cudaMemGetInfo, &available, &total);
    return available;
}
