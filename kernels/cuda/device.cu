// Opens a GPU, and owns its two streams: one that computes, and its loader's.
#include <cstdio>
#include <cstdlib>

#include "kernels/cuda/gpu.cuh"

bool gpu_require(Gpu &gpu, bool holds, const char *what, const char *reason) {
    if (!holds && !gpu.failure[0])
        snprintf(gpu.failure, sizeof gpu.failure, "%s: %s", what, reason);
    return !gpu.failure[0];
}

bool gpu_check(Gpu &gpu, const char *what, cudaError_t status) {
    return gpu_require(gpu, status == cudaSuccess, what, cudaGetErrorString(status));
}

bool gpu_check(Gpu &gpu, const char *what, cublasStatus_t status) {
    return gpu_require(gpu, status == CUBLAS_STATUS_SUCCESS, what, cublasLtGetStatusString(status));
}

Gpu &gpu_enter(Device *device) {
    Gpu &gpu = *static_cast<Gpu *>(device);
    CHECKED(gpu, cudaSetDevice, gpu.index);
    return gpu;
}

// Also takes a GPU that is half open.
void gpu_close(Device *device) {
    Gpu &gpu = *static_cast<Gpu *>(device);
    if (gpu.loader)
        gpu_close(gpu.loader);
    if (gpu.stream) {
        gpu_finish(device);
        gpu_leave_peers(gpu);
        gpu_free_spare(gpu);
        for (const auto &entry : gpu.plans)
            matmul_plan_destroy(entry.second);
        if (gpu.blas)
            cublasLtDestroy(gpu.blas);
        for (Stage stage : {gpu.filling, gpu.sending}) {
            cudaFreeHost(stage.memory);
            if (stage.sent)
                cudaEventDestroy(stage.sent);
        }
        cudaFree(gpu.workspace);
        cudaFree(gpu.scratch);
        cudaStreamDestroy(gpu.stream);
    }
    delete &gpu;
}

static bool choose_gpu(Gpu &gpu, int local_rank) {
    int count = 0;
    if (!gpu_check(gpu, "no usable GPU", cudaGetDeviceCount(&count)) || count == 0)
        return gpu_check(gpu, "no usable GPU", cudaErrorNoDevice);
    gpu.index = local_rank % count;
    cudaDeviceProp properties;
    if (!CHECKED(gpu, cudaGetDeviceProperties, &properties, gpu.index))
        return false;
    snprintf(gpu.name, sizeof gpu.name, "cuda (%.100s)", properties.name);
    static_assert(sizeof gpu.uuid == sizeof properties.uuid);
    memcpy(gpu.uuid, &properties.uuid, sizeof gpu.uuid);
    const char *wanted = getenv("KVCAL_CUDA_WGMMA");
    gpu.uses_wgmma = properties.major == 9 && wanted && strcmp(wanted, "1") == 0;
    if (properties.major < 8)
        snprintf(gpu.failure, sizeof gpu.failure, "%.100s is sm_%d%d, and the kernels need sm_80 (Ampere) or later",
                 properties.name, properties.major, properties.minor);
    return !gpu.failure[0] && CHECKED(gpu, cudaSetDevice, gpu.index);
}

static bool open_stage(Gpu &gpu, Stage &stage) {
    return CHECKED(gpu, cudaMallocHost, (void **)&stage.memory, STAGE_BYTES) &&
           CHECKED(gpu, cudaEventCreateWithFlags, &stage.sent, cudaEventDisableTiming);
}

static bool open_stream(Gpu &gpu) {
    return CHECKED(gpu, cudaStreamCreateWithFlags, &gpu.stream, cudaStreamNonBlocking) &&
           CHECKED(gpu, cudaMalloc, &gpu.scratch, STAGE_BYTES) && open_stage(gpu, gpu.filling) &&
           open_stage(gpu, gpu.sending);
}

static bool open_loader(Gpu &gpu) {
    Gpu &loader = *new Gpu();
    loader.ops = gpu_ops;
    loader.ops.allocate = device_landing;
    loader.index = gpu.index;
    gpu.loader = &loader;
    return gpu_require(gpu, open_stream(loader), "the loader", loader.failure);
}

extern "C" CudaOpen kvcal_cuda_open;

Device *kvcal_cuda_open(int local_rank, char *failure, size_t failure_size) {
    Gpu &gpu = *new Gpu();
    gpu.ops = gpu_ops;
    gpu.link = &gpu_link;
    gpu.is_gpu = true;
    gpu.fastest_type = TYPE_F16;
    gpu.chunk_rows = 4096;
    gpu.chunk_vocabulary = 8192; // few enough that the score kernel's second pass finds its rows in the cache
    if (choose_gpu(gpu, local_rank) && open_stream(gpu) && CHECKED(gpu, cublasLtCreate, &gpu.blas) &&
        CHECKED(gpu, cudaMalloc, &gpu.workspace, WORKSPACE_BYTES) && open_loader(gpu))
        return &gpu;
    snprintf(failure, failure_size, "%s", gpu.failure);
    gpu_close(&gpu);
    return nullptr;
}
