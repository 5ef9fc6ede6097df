// Flash attention on tensor cores. Each warp owns some of a block's queries and keeps their output in registers. Values
// load while the weights are computed, and the next keys while the values are mixed.
#include "kernels/cuda/softmax.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP;

// For heads of up to SIZE values. The tiles are as large as 255 registers allow.
template <int SIZE> struct Tiles {
    static constexpr int WARP_ROWS = SIZE <= 128 ? 32 : 16, ROWS = WARPS * WARP_ROWS, KEYS = 64;
    TileRow<SIZE> queries[ROWS], keys[KEYS], values[KEYS];
};

template <NumberType TYPE, int SIZE>
static __global__ void __launch_bounds__(THREADS, 2) attention_kernel(Attention call) {
    constexpr int WARP_ROWS = Tiles<SIZE>::WARP_ROWS, KEYS = Tiles<SIZE>::KEYS;
    Tiles<SIZE> &tiles = *shared_memory<Tiles<SIZE>>();
    QueryBlock block(call, Tiles<SIZE>::ROWS);
    int warp_row = threadIdx.x / WARP * WARP_ROWS;
    tile_load_async<THREADS>(tiles.queries, block.part(call, call.queries), 0);

    Softmax<WARP_ROWS, SIZE> softmax;
    NOT_UNROLLED
    for (int recent = call.recent > 0; recent >= 0; recent--) {
        Band band(call, block, recent);
        // Newest first: tiles then line up with the causal edge at any start.
        int key = (int)band.keys.rows - KEYS;
        if (key > -KEYS)
            tile_load_async<THREADS>(tiles.keys, band.keys, key);
        NOT_UNROLLED
        for (; key > -KEYS; key -= KEYS) {
            wait_for_copies();
            __syncthreads(); // the keys are here, and no warp still reads the last values
            tile_load_async<THREADS>(tiles.values, band.values, key);
            Sums<WARP_ROWS, KEYS> scores = {};
            multiply_transposed<TYPE>(scores, tiles.queries + warp_row, tiles.keys);
            mask(scores, band, warp_row, key);
            softmax.weigh(scores, call.scale * LOG2_E);
            softmax.rescale();

            wait_for_copies();
            __syncthreads(); // the values are here, and no warp still reads the keys
            if (key > 0)
                tile_load_async<THREADS>(tiles.keys, band.keys, key - KEYS);
            multiply<TYPE>(softmax.mixed, scores, tiles.values);
        }
    }

    softmax.finish(call, block, warp_row);
    sums_store<TYPE>(block.part(call, call.out), warp_row, softmax.mixed, tiles.queries + warp_row);
}

template <int SIZE> static void launch_attention(Gpu &gpu, const Attention &call) {
    static_assert(sizeof(Tiles<SIZE>) <= SHARED_BYTES_LIMIT);
    auto attention =
        call.queries.type == TYPE_F16 ? attention_kernel<TYPE_F16, SIZE> : attention_kernel<TYPE_BF16, SIZE>;
    LAUNCH(gpu, attention, QueryBlock::grid(call, Tiles<SIZE>::ROWS, THREADS, sizeof(Tiles<SIZE>)), call);
}

void gpu_attention(Device *device, const Attention *call) {
    Gpu &gpu = gpu_enter(device);
    if (!require_attention(gpu, "attention", *call))
        return;
    if (call->queries.type == TYPE_F32)
        gpu_attention_f32(gpu, *call);
    else if (gpu.uses_wgmma && call->head_size > 32)
        gpu_attention_hopper(gpu, *call);
    else
        with_padded_size(call->head_size, [&](auto size) { launch_attention<decltype(size)::value>(gpu, *call); });
}
