// A tile is a vector for each lane of a warp, in shared memory. With an odd stride, both a lane's own vector and one
// value of all vectors spread over the banks.
#pragma once

#include "kernels/cuda/rows.cuh"

static_assert(BLOCK_TOKENS == WARP);

static inline size_t tile_bytes(int size) {
    return WARP * (size + 1) * sizeof(float);
}

// From WARP on, the vectors are those of further tiles.
__device__ __forceinline__ float *tile_vector(int size, int vector) {
    return shared_memory<float>() + vector * (size + 1);
}
