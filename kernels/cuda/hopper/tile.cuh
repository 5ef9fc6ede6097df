// Tiles that the copy engine fills and that a warp group multiplies, straight from shared memory.
#pragma once

#include "kernels/cuda/hopper/ptx.cuh"
#include "kernels/cuda/tile.cuh"

constexpr int GROUP_WARPS = 4, GROUP = GROUP_WARPS * WARP, GROUP_ROWS = 64;
// A strip's rows are 128 bytes, whose chunks are swizzled by the address, in a pattern that repeats every 8 rows.
constexpr int STRIP = 64, PATTERN_BYTES = 8 * STRIP * sizeof(uint16_t);

template <int ROWS, int COLS> struct Strips {
    uint16_t values[COLS / STRIP][ROWS][STRIP]; // must start on a pattern

    // One thread starts to copy a head's rows from `first_row` on.
    __device__ __forceinline__ void load(const CUtensorMap &map, int head, int first_row, Barrier &landed) {
        barrier_arrive_and_announce(landed, sizeof values);
        UNROLLED
        for (int strip = 0; strip < COLS / STRIP; strip++)
            copy_box(values[strip], map, strip * STRIP, head, first_row, landed);
    }

    // Of the part that starts there. Its fields count chunks: the start, and the steps between strips and patterns.
    __device__ __forceinline__ uint64_t descriptor(int row, int col) const {
        constexpr uint64_t SWIZZLE_128 = 1ull << 62,
                           STEPS = sizeof values[0] / 16 << 16 | (uint64_t)PATTERN_BYTES / 16 << 32;
        uint32_t start = shared_address(values) / 16 + ((col / STRIP * ROWS + row) * STRIP + col % STRIP) / CHUNK;
        return SWIZZLE_128 | (STEPS + start);
    }
};

// Lets Strips<rows, ...> load the heads of a matrix.
static inline CUtensorMap map_heads(Gpu &gpu, Matrix matrix, int head_size, int rows) {
    static auto encode = [] {
        void *function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t sizes[] = {(cuuint64_t)head_size, (cuuint64_t)matrix.cols / head_size, (cuuint64_t)matrix.rows};
    const cuuint64_t strides[] = {head_size * sizeof(uint16_t), matrix.stride * sizeof(uint16_t)};
    const cuuint32_t box[] = {STRIP, 1, (cuuint32_t)rows}, steps[] = {1, 1, 1};
    CUtensorMap map = {};
    gpu_require(gpu,
                encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
                "cuTensorMapEncodeTiled", "the driver refuses a tensor map");
    return map;
}

// Tiles on their way from one loading thread to READERS warps, which each take all of them, in order.
template <typename Tile> struct Queue {
    static constexpr int SLOTS = 2;
    Tile *tiles;
    Barrier *filled, *emptied;

    __device__ __forceinline__ void put(int number, const CUtensorMap &map, int head, int first_row) const {
        barrier_wait(emptied[number % SLOTS], number / SLOTS - 1);
        tiles[number % SLOTS].load(map, head, first_row, filled[number % SLOTS]);
    }
    __device__ __forceinline__ const Tile &take(unsigned number) const {
        barrier_wait(filled[number % SLOTS], number / SLOTS);
        return tiles[number % SLOTS];
    }
    __device__ __forceinline__ void give_back(unsigned number) const {
        if (threadIdx.x % WARP == 0)
            barrier_arrive(emptied[number % SLOTS]);
    }
};

template <typename T, size_t COUNT> __device__ __forceinline__ void pin(T (&values)[COUNT]) {
    UNROLLED
    for (T &value : values)
        pin(value);
}

// Starts the batch sums = a b^T, on the group's rows of `a` from `first_row` on.
template <NumberType TYPE, int ROWS, int COLS, int DEPTH>
__device__ __forceinline__ void group_multiply_transposed(Sums<16, COLS> &sums, const Strips<ROWS, DEPTH> &a,
                                                          int first_row, const Strips<COLS, DEPTH> &b) {
    pin(sums.pieces);
    products_open();
    product_start<TYPE, COLS, false>(sums.pieces[0], a.descriptor(first_row, 0), b.descriptor(0, 0));
    UNROLLED
    for (int k = 16; k < DEPTH; k += 16)
        product_start<TYPE, COLS, true>(sums.pieces[0], a.descriptor(first_row, k), b.descriptor(0, k));
    products_close();
}

// Starts the batch sums += a b. `a` must stay as it is until the batch has been waited for.
template <NumberType TYPE, int COLS, int DEPTH>
__device__ __forceinline__ void group_multiply(Sums<16, COLS> &sums, uint32_t (&a)[DEPTH / 16][4],
                                               const Strips<DEPTH, COLS> &b) {
    constexpr int STEP = COLS % 128 ? 64 : 128;
    pin(sums.pieces);
    pin(a);
    products_open();
    UNROLLED
    for (int k = 0; k < DEPTH; k += 16) {
        UNROLLED
        for (int col = 0; col < COLS; col += STEP)
            product_start<TYPE, STEP>(sums.pieces[0] + col / 8, a[k / 16], b.descriptor(k, col));
    }
    products_close();
}
