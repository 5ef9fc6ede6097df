#include "kernels/math/checksum.h"

#include <numeric>
#include <vector>

#include "kernels/cuda/gpu.cuh"

static __global__ void checksum_kernel(uint64_t *sums, const uint64_t *words, int64_t count) {
    int64_t thread = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    sums[thread] = checksum_words(words, count, thread, (int64_t)gridDim.x * blockDim.x);
}

uint64_t gpu_checksum(Device *device, const uint64_t *words, int64_t count) {
    constexpr int64_t WORDS_PER_THREAD = 64, THREADS_MAX = 1 << 17;
    static_assert(THREADS_MAX * sizeof(uint64_t) <= STAGE_BYTES);
    Gpu &gpu = gpu_enter(device);
    Grid grid = grid_of_threads(std::min(divide_up(count, WORDS_PER_THREAD), THREADS_MAX));
    std::vector<uint64_t> sums(grid.blocks * grid.threads);
    LAUNCH(gpu, checksum_kernel, grid, (uint64_t *)gpu.scratch, words, count);
    gpu_download(device, sums.data(), gpu.scratch, sums.size() * sizeof(uint64_t));
    return std::accumulate(sums.begin(), sums.end(), uint64_t{0});
}
