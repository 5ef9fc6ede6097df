// The inline PTX that only sm_90a has. The emulator in tests/ has a header of its own in this one's place.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

// A barrier in shared memory. A phase ends when `count` threads have arrived and all announced bytes have landed.
using Barrier = uint64_t;

__device__ __forceinline__ void barrier_init(Barrier &barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.proxy.async.shared::cta;" ::"r"(shared_address(&barrier)),
                 "r"(count)
                 : "memory");
}

__device__ __forceinline__ void barrier_arrive(Barrier &barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

__device__ __forceinline__ void barrier_arrive_and_announce(Barrier &barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// Until phase number `phase` has ended, which must be the current one or the last. Phase -1 has always ended.
__device__ __forceinline__ void barrier_wait(Barrier &barrier, int phase) {
    asm volatile("{\n.reg .pred ended;\nagain:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n}" ::"r"(shared_address(&barrier)),
                 "r"(phase & 1)
                 : "memory");
}

// The block's numbered barriers; 0 is that of __syncthreads. `threads` counts those that wait and those that pass.
__device__ __forceinline__ void numbered_wait(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void numbered_pass(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Starts to copy the map's box at these coordinates, innermost first. What lies outside the tensor becomes zero.
__device__ __forceinline__ void copy_box(void *shared_to, const CUtensorMap &map, int x, int y, int z,
                                         Barrier &landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared_to)),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed))
                 : "memory");
}

// Moves registers between a block's warp groups. Each of a group's threads must call it.
template <int COUNT, bool MORE> __device__ __forceinline__ void set_registers() {
    if constexpr (MORE)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A warp group's products run in the background, in batches: open, start some, close, and later wait.
__device__ __forceinline__ void products_open() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void products_close() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int BATCHES_LEFT> __device__ __forceinline__ void products_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(BATCHES_LEFT) : "memory");
}

// Keeps the compiler from moving a use of the register across the calls above.
__device__ __forceinline__ void pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void pin(uint32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

#define SUMS_4(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define SUMS_32(n)                                                                                                     \
    SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3), SUMS_4(n + 4), SUMS_4(n + 5), SUMS_4(n + 6), SUMS_4(n + 7)
#define TEN(tens)                                                                                                      \
    ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens             \
    "7, %" #tens "8, %" #tens "9"
#define FIRST_30 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9" TEN(1) TEN(2)
#define N64(type) "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FIRST_30 ", %30, %31}, "
#define N128(type)                                                                                                     \
    "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FIRST_30 TEN(3) TEN(4)                           \
        TEN(5) ", %60, %61, %62, %63}, "
#define BY_TYPE(instruction, rest, ...)                                                                                \
    if constexpr (TYPE == TYPE_F16)                                                                                    \
        asm volatile(instruction("f16") rest : __VA_ARGS__);                                                           \
    else                                                                                                               \
        asm volatile(instruction("bf16") rest : __VA_ARGS__)

// c[64, COLS] (+)= a[64, 16] b[COLS, 16]^T, from descriptors of shared memory. Each warp has 16 rows of c, in pieces
// as multiply_add has them. COLS is 64 or 128.
template <NumberType TYPE, int COLS, bool ADDS>
__device__ __forceinline__ void product_start(float (*c)[4], uint64_t a, uint64_t b) {
    if constexpr (COLS == 64) {
        BY_TYPE(N64, "%32, %33, %34, 1, 1, 0, 0;", SUMS_32(0) : "l"(a), "l"(b), "n"((int)ADDS));
    } else {
        BY_TYPE(N128, "%64, %65, %66, 1, 1, 0, 0;", SUMS_32(0), SUMS_32(8) : "l"(a), "l"(b), "n"((int)ADDS));
    }
}

// c[64, COLS] += a[64, 16] b[16, COLS], with each warp's rows of `a` as multiply_add has them.
template <NumberType TYPE, int COLS>
__device__ __forceinline__ void product_start(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
    if constexpr (COLS == 64) {
        BY_TYPE(N64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", SUMS_32(0) : OPERANDS);
    } else {
        BY_TYPE(N128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", SUMS_32(0), SUMS_32(8) : OPERANDS);
    }
}

#undef OPERANDS
#undef BY_TYPE
#undef N128
#undef N64
#undef FIRST_30
#undef TEN
#undef SUMS_32
#undef SUMS_4
