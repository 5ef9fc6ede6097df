// The CUDA device: its state, and how its ops launch kernels and keep the first failure.
#pragma once

#include <algorithm>
#include <array>
#include <cublasLt.h>
#include <cuda_runtime.h>
#include <map>

#include "kernels/cuda/ops.cuh"

// The workspace is what cuBLAS recommends for Hopper, and more than it asks for older GPUs.
constexpr size_t WORKSPACE_BYTES = 32 << 20, STAGE_BYTES = 8 << 20;
constexpr size_t SHARED_BYTES_LIMIT = 99 << 10; // sm_86 and sm_89 give a block no more

// Pinned host memory on its way to the GPU.
struct Stage {
    char *memory;
    cudaEvent_t sent;
};

struct MatmulPlan {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t weights, in, out;
    cublasLtMatmulAlgo_t algorithm;
};

struct Gpu : Device {
    int index;
    bool uses_wgmma;
    cudaStream_t stream;
    cublasLtHandle_t blas;
    void *workspace; // WORKSPACE_BYTES for cuBLASLt
    void *scratch;   // STAGE_BYTES for one op at a time
    Stage filling, sending;
    size_t filled_bytes;
    std::map<std::array<int64_t, 9>, MatmulPlan> plans;
    std::map<void *, size_t> held;       // what `allocate` gave, with its bytes
    std::multimap<size_t, void *> spare; // what was released since
    struct ncclComm *peers;              // once it has joined them
    char failure[256];
};

// Every op starts here: CUDA's current GPU belongs to a host thread, and any thread may call an op.
Gpu &gpu_enter(Device *device);

// These keep the first failure, and give whether there has been none.
bool gpu_require(Gpu &gpu, bool holds, const char *what, const char *reason);
bool gpu_check(Gpu &gpu, const char *what, cudaError_t status);
bool gpu_check(Gpu &gpu, const char *what, cublasStatus_t status);
#define CHECKED(gpu, function, ...) gpu_check(gpu, #function, function(__VA_ARGS__))

struct Grid {
    int64_t blocks;
    int threads;
    size_t shared_bytes;
    int64_t blocks_y = 1, blocks_z = 1; // at most 65,535
};

static inline Grid grid_of_threads(int64_t count) {
    constexpr int THREADS = 256;
    return {divide_up(count, THREADS), THREADS, 0};
}

template <typename... Parameters, typename... Arguments>
void gpu_launch(Gpu &gpu, const char *name, void (*kernel)(Parameters...), Grid grid, const Arguments &...arguments) {
    constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;
    if (!gpu_require(gpu, grid.blocks <= INT32_MAX, name, "too many blocks") ||
        grid.blocks * grid.blocks_y * grid.blocks_z == 0)
        return;
    if (grid.shared_bytes > DEFAULT_SHARED_BYTES)
        gpu_check(gpu, name,
                  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(grid.blocks, grid.blocks_y, grid.blocks_z);
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = gpu.stream;
    gpu_check(gpu, name, cudaLaunchKernelEx(&config, kernel, arguments...));
}
#define LAUNCH(gpu, kernel, ...) gpu_launch(gpu, #kernel, kernel, __VA_ARGS__)

void matmul_plan_destroy(const MatmulPlan &plan);
void gpu_free_spare(Gpu &gpu);
void gpu_leave_peers(Gpu &gpu);
