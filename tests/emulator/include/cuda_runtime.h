// Stands in for the part of CUDA's runtime and language that kernels/cuda/ uses. `__shared__` is missing on purpose:
// shared memory comes from shared_memory(), which the emulator can poison and bound.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "kernels/ops.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidConfiguration,
    cudaErrorInvalidDevice,
    cudaErrorInvalidResourceHandle,
    cudaErrorNoDevice,
    cudaErrorNotReady,
    cudaErrorLaunchFailure
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2 };
using cudaStream_t = struct Stream *;
using cudaEvent_t = struct Event *;

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {
    }
};

struct cudaUUID_t {
    char bytes[16];
};

struct cudaDeviceProp {
    char name[256];
    cudaUUID_t uuid;
    int major, minor;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMallocHost(void **memory, size_t bytes);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaMemGetInfo(size_t *available, size_t *total);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);

namespace emulator {

cudaError_t allow_shared_bytes(const void *kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, std::function<void()> thread);

// These fault unless all that the argument points to is in the GPU's memory. A new kind of argument needs one too.
void check_argument(const void *pointer);
void check_argument(Matrix matrix);
void check_argument(const Norm &norm);
void check_argument(const Rope &rope);
void check_argument(const Quantize &call);
void check_argument(const Attention &call);
void check_argument(const AttentionMatrix &call);
void check_argument(const AttentionGradients &gradients);
void check_argument(const PackedLayer &layer);
void check_argument(const PackedAttention &call);
inline void check_argument(const Stretches &work) {
    check_argument(work.queries);
}
inline void check_argument(const RowSum &call) {
    check_argument(call.out);
    check_argument(call.in);
    check_argument(call.places);
    check_argument(call.weights);
}
inline void check_argument(const RoutingRule &) {
}
inline void check_argument(int64_t) {
}
// Tensor maps, which were checked when they were made.
template <typename Maps> std::enable_if_t<alignof(Maps) == 64> check_argument(const Maps &) {
}

void check_alignment(const void *address, size_t bytes);

// One warp-wide instruction. It runs once, when all 32 lanes have brought their operands.
using WarpInstruction = void(void *const *operands_of_lanes);
void warp_execute(WarpInstruction *instruction, void *operands);
void block_barrier(int line);
uint64_t shuffle_xor(unsigned lanes, uint64_t value, int step);

// Each copy, which is how a kernel loads or stores one, checks its address.
template <typename T, int COUNT> struct alignas(COUNT * sizeof(T)) Aligned {
    Aligned() = default;
    Aligned(const Aligned &from) {
        check_alignment(&from, COUNT * sizeof(T));
    }
    Aligned &operator=(const Aligned &from) { // NOLINT(bugprone-unhandled-self-assignment): it holds nothing
        check_alignment(&from, COUNT * sizeof(T));
        check_alignment(this, COUNT * sizeof(T));
        return *this;
    }
};

} // namespace emulator

template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int value) {
    return emulator::allow_shared_bytes((const void *)kernel, value);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               const Arguments &...arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096);
    (emulator::check_argument(arguments), ...);
    return emulator::launch(*config, (const void *)kernel, [=] { kernel(arguments...); });
}

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
using std::max;
using std::min;

struct uint2 : emulator::Aligned<uint32_t, 2> {
    uint32_t x, y;
};
struct uint4 : emulator::Aligned<uint32_t, 4> {
    uint32_t x, y, z, w;
};
struct float2 : emulator::Aligned<float, 2> {
    float x, y;
};
struct float4 : emulator::Aligned<float, 4> {
    float x, y, z, w;
};
static_assert(sizeof(uint2) == 8 && sizeof(uint4) == 16 && sizeof(float2) == 8 && sizeof(float4) == 16);

inline uint2 make_uint2(uint32_t x, uint32_t y) {
    return {{}, x, y};
}

inline float2 make_float2(float x, float y) {
    return {{}, x, y};
}

inline float4 make_float4(float x, float y, float z, float w) {
    return {{}, x, y, z, w};
}

inline float __fadd_rn(float a, float b) {
    return a + b;
}

inline float __fdividef(float a, float b) {
    return a / b;
}

inline void __syncthreads(int line = __builtin_LINE()) {
    emulator::block_barrier(line);
}

inline void __syncwarp() {
    emulator::warp_execute([](void *const *) {}, nullptr);
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T value, int step) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle_xor(lanes, bits, step);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename T> T __shfl_sync(unsigned lanes, T value, int from) {
    return __shfl_xor_sync(lanes, value, (int)threadIdx.x % 32 ^ from);
}

// NOLINTEND(bugprone-reserved-identifier)
