// Appending to a packed layer and reading it back. A lane runs a format's own definition on one vector in shared
// memory, as in quantize.cu, and a warp takes a block of slots, so that its accesses to them are coalesced.
#include "kernels/cuda/packed.cuh"
#include "kernels/math/packed_append.h"

// The ranges come before the strips.
constexpr int RANGES_STEP = -1;

SHARED_INLINE int64_t step_items(PackedShape shape, int step, int64_t start, int64_t end) {
    return step == RANGES_STEP ? strip_new_groups(shape, start, end)
                               : strip_new_blocks(shape, (StripKind)step, start, end);
}

static __device__ __forceinline__ void append_block(const Appender &appender, StripKind kind, int64_t block) {
    int lane = threadIdx.x;
    PackedStrip strip = strip_of(appender.shape, appender.cell, kind);
    int64_t position =
        new_position(&strip, strip_news(appender.shape, kind, appender.start, appender.end), block, lane);
    if (position >= 0)
        appender_encode(&appender, &strip, kind, position);
    for (int turn = 0, turns = strip.record_bits % UNIT_BITS ? WARP : 1; turn < turns; turn++) {
        if (position >= 0 && lane % turns == turn)
            appender_write(&appender, &strip, position);
        __syncwarp();
    }
}

// More than one step only if a cell has one warp.
static __global__ void append_kernel(PackedLayer layer, Matrix in, int first_step, int end_step) {
    int size = layer.shape.size, lane = threadIdx.x;
    Appender appender = appender_of(&layer, blockIdx.y, in, tile_vector(size, lane),
                                    reinterpret_cast<uint32_t *>(tile_vector(size, WARP + lane)));
    for (int step = first_step; step < end_step; step++) {
        int64_t items = step_items(layer.shape, step, appender.start, appender.end);
        for (int64_t item = blockIdx.x; item < items; item += gridDim.x)
            if (step != RANGES_STEP)
                append_block(appender, (StripKind)step, item);
            else if (lane == 0)
                append_ranges(&appender, item, tile_vector(size, 1), tile_vector(size, 2));
        __syncwarp();
    }
}

void gpu_packed_append(Device *device, const PackedLayer *layer, Matrix in) {
    Gpu &gpu = gpu_enter(device);
    Grid grid = {1, WARP, 2 * tile_bytes(layer->shape.size), packed_cell_count(layer)};
    if (in.rows == 1) {
        LAUNCH(gpu, append_kernel, grid, *layer, in, RANGES_STEP, (int)STRIP_COUNT);
        return;
    }
    for (int step = RANGES_STEP; step < STRIP_COUNT; step++) {
        grid.blocks = step_items(layer->shape, step, layer->length - in.rows, layer->length);
        LAUNCH(gpu, append_kernel, grid, *layer, in, step, step + 1);
    }
}

static __global__ void read_kernel(Matrix out, PackedLayer layer, int64_t first) {
    int size = layer.shape.size, lane = threadIdx.x;
    int64_t top = (int64_t)blockIdx.x * WARP;
    if (top + lane < out.rows)
        packed_read_vector(tile_vector(size, lane), &layer, blockIdx.y, first + top + lane);
    __syncwarp();
    for (int row = 0; row < WARP && top + row < out.rows; row++)
        for (int i = lane; i < size; i += WARP)
            matrix_set(out, top + row, blockIdx.y * size + i, tile_vector(size, row)[i]);
}

void gpu_packed_read(Device *device, Matrix out, const PackedLayer *layer, int64_t first) {
    Grid grid = {divide_up(out.rows, WARP), WARP, tile_bytes(layer->shape.size), packed_cell_count(layer)};
    LAUNCH(gpu_enter(device), read_kernel, grid, out, *layer, first);
}
