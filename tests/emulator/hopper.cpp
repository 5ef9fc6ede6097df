// The barriers, tensor copies and warp-group products of sm_90a. Copies and products happen when they are waited for.
#include <deque>
#include <utility>
#include <vector>

#include "kernels/cuda/hopper/ptx.cuh"
#include "tests/emulator/emulator.h"

using namespace emulator;

namespace {

constexpr uint32_t SHARED_BASE = 16; // no more aligned than CUDA promises
constexpr int CHUNK_BYTES = 16, SWIZZLE_BYTES = 128, NUMBERED_BARRIERS = 16;

struct BoxCopy {
    uint32_t to;
    CUtensorMap map;
    int corner[3];
    Barrier *landed;
};

struct Batches {
    std::vector<GroupProduct> open;
    bool is_open;
    std::deque<std::vector<GroupProduct>> closed;
};

struct {
    int arrived, phase;
} numbered[NUMBERED_BARRIERS];
std::vector<BoxCopy> copies;
Batches batches[THREADS_MAX];

} // namespace

uint32_t shared_address(const void *pointer) {
    return (const char *)pointer - shared_start + SHARED_BASE;
}

// Bits 7 to 9 of an address flip bits 4 to 6.
static char *swizzled(uint32_t address) {
    return shared_start + ((address ^ (address >> 3 & 0x70)) - SHARED_BASE);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    if (rank != 3)
        return CUDA_ERROR_INVALID_VALUE;
    *map = {(const char *)data, {sizes[0], sizes[1], sizes[2]}, {2, strides[0], strides[1]}, {box[0], box[1], box[2]}};
    bool valid = ((uintptr_t)data | strides[0] | strides[1]) % CHUNK_BYTES == 0 && 2 * box[0] == SWIZZLE_BYTES;
    size_t bytes = 2;
    for (int i = 0; i < 3; i++) {
        valid = valid && sizes[i] > 0 && box[i] > 0 && box[i] <= 256 && steps[i] == 1;
        bytes += (sizes[i] - 1) * map->strides[i];
    }
    return valid && is_device_memory(data, bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, uint64_t, void *) {
    *function = strcmp(name, "cuTensorMapEncodeTiled") == 0 ? (void *)cuTensorMapEncodeTiled : nullptr;
    return cudaSuccess;
}

void barrier_init(Barrier &barrier, int count) {
    barrier = {0, (uint8_t)count, (uint8_t)count, 0};
}

static void end_phase_if_complete(Barrier &barrier) {
    if (barrier.awaited_threads == 0 && barrier.awaited_bytes == 0)
        barrier = {0, barrier.count, barrier.count, (uint8_t)!barrier.phase};
}

void barrier_arrive_and_announce(Barrier &barrier, int bytes) {
    if (barrier.awaited_threads-- == 0)
        fault("more threads arrive at an mbarrier than it counts");
    barrier.awaited_bytes += bytes;
    end_phase_if_complete(barrier);
}

static int box_bytes(const CUtensorMap &map) {
    return SWIZZLE_BYTES * map.box[1] * map.box[2];
}

void copy_box(void *shared_to, const CUtensorMap &map, int x, int y, int z, Barrier &landed) {
    check_shared_chunk((char *)shared_to + box_bytes(map) - CHUNK_BYTES);
    if (shared_address(shared_to) % (8 * SWIZZLE_BYTES) != 0 || 2 * x % CHUNK_BYTES != 0)
        fault("a tensor copy is misaligned");
    memset(shared_to, POISON, box_bytes(map));
    copies.push_back({shared_address(shared_to), map, {x, y, z}, &landed});
}

static void land(const BoxCopy &copy) {
    const CUtensorMap &map = copy.map;
    for (int offset = 0; offset < box_bytes(map); offset += 2) {
        int row = offset / SWIZZLE_BYTES;
        const int in_box[] = {offset % SWIZZLE_BYTES / 2, row % (int)map.box[1], row / (int)map.box[1]};
        const char *from = map.data;
        for (int i = 0; i < 3 && from; i++) {
            auto index = (uint64_t)(int64_t)(copy.corner[i] + in_box[i]);
            from = index < map.sizes[i] ? from + index * map.strides[i] : nullptr;
        }
        memcpy(swizzled(copy.to + offset), from ? from : "\0", 2);
    }
    copy.landed->awaited_bytes -= box_bytes(map);
    end_phase_if_complete(*copy.landed);
}

void barrier_wait(Barrier &barrier, int phase) {
    wait_until([&] {
        auto has_ended = [&] { return barrier.phase != (phase & 1); };
        if (!has_ended())
            std::erase_if(copies, [&](const BoxCopy &copy) { return copy.landed == &barrier && (land(copy), true); });
        return has_ended();
    });
}

void numbered_pass(int number, int threads) {
    if (++numbered[number].arrived == threads)
        numbered[number] = {0, numbered[number].phase + 1};
}

void numbered_wait(int number, int threads) {
    int phase = numbered[number].phase;
    numbered_pass(number, threads);
    wait_until([&] { return numbered[number].phase != phase; });
}

void products_open() {
    batches[threadIdx.x].is_open = true;
}

void emulator::product_start(GroupProduct product) {
    if (!batches[threadIdx.x].is_open)
        fault("wgmma needs a fence before it");
    batches[threadIdx.x].open.push_back(product);
}

void products_close() {
    Batches &own = batches[threadIdx.x];
    own.closed.push_back(std::exchange(own.open, {}));
    own.is_open = false;
}

// Value `along` of line `across`, where the lines are 128 bytes and come in groups of 8.
static float operand_at(uint64_t descriptor, NumberType type, int across, int along) {
    auto field = [&](int first_bit) { return (uint32_t)(descriptor >> first_bit & 0x3FFF) * CHUNK_BYTES; };
    constexpr int LINE = SWIZZLE_BYTES / 2;
    return number_load(swizzled(field(0) + along / LINE * field(16) + across / 8 * field(32) +
                                across % 8 * SWIZZLE_BYTES + along % LINE * 2),
                       type, 0);
}

// One warp's 16 rows of m64nNk16.
static void wgmma(void *const *operands) {
    auto *lanes = (GroupProduct *const *)operands;
    const GroupProduct &product = *lanes[0];
    if (product.b_descriptor >> 62 != 1 || (!product.a && product.a_descriptor >> 62 != 1))
        return fault("only the 128-byte swizzle is emulated");
    int first_row = threadIdx.x / WARP % 4 * 16;
    float a[16][16];
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            a[row][k] = product.a ? number_load(lanes[row % 8 * 4 + k % 8 / 2]->a, product.type,
                                                k / 8 * 4 + row / 8 * 2 + k % 2)
                                  : operand_at(product.a_descriptor, product.type, first_row + row, k);
    for (int col = 0; col < product.cols; col++) {
        float sums[16] = {};
        for (int k = 0; k < 16; k++) {
            float b = operand_at(product.b_descriptor, product.type, product.a ? k : col, product.a ? col : k);
            for (int row = 0; row < 16; row++)
                sums[row] += a[row][k] * b;
        }
        for (int row = 0; row < 16; row++) {
            float &sum = lanes[row % 8 * 4 + col % 8 / 2]->c[col / 8][row / 8 * 2 + col % 2];
            sum = (product.adds ? sum : 0) + sums[row];
        }
    }
}

void emulator::products_wait(size_t batches_left) {
    for (auto &closed = batches[threadIdx.x].closed; closed.size() > batches_left; closed.pop_front())
        for (GroupProduct &product : closed.front())
            warp_execute(wgmma, &product);
}

void emulator::check_block_is_idle() {
    auto has_products = [](const Batches &own) { return !own.open.empty() || !own.closed.empty(); };
    if (!copies.empty() || std::any_of(batches, batches + blockDim.x, has_products) ||
        std::any_of(numbered, numbered + NUMBERED_BARRIERS, [](auto barrier) { return barrier.arrived > 0; }))
        fault("a block ended with a tensor copy, a product or a barrier unfinished");
}
