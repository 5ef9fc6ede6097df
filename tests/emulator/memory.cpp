// Device memory is one mapping, which all emulated GPUs of a process share. Poisoned gaps part its allocations.
#include <cstdlib>
#include <map>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "tests/emulator/emulator.h"

using namespace emulator;

constexpr size_t ALIGNMENT = 256, GAP = 256, PAGE = 2 << 20;

using Allocations = std::map<const char *, size_t>;
static Allocations on_device, pinned;
static const size_t capacity = setting("KVCAL_EMULATED_MIB", 4096) << 20;

// With huge pages, opening and closing it is cheap.
static char *const arena = [] {
    void *start = mmap(nullptr, capacity + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(start, capacity + 2 * PAGE, MADV_HUGEPAGE);
    return start == MAP_FAILED ? nullptr : (char *)round_up((intptr_t)start, PAGE);
}();
static size_t reach; // of the allocations so far
static uint64_t allocations_made;

uint64_t emulator::allocation_count() {
    return allocations_made;
}

static size_t with_gap(size_t bytes) {
    return round_up(bytes, ALIGNMENT) + GAP;
}

static bool holds(const Allocations &allocations, const void *start, size_t bytes) {
    auto turn = take_turn();
    auto after = allocations.upper_bound((const char *)start);
    if (after == allocations.begin())
        return false;
    auto [first, size] = *std::prev(after);
    return (const char *)start + bytes <= first + size;
}

bool emulator::is_device_memory(const void *start, size_t bytes) {
    return holds(on_device, start, bytes);
}

bool emulator::is_pinned_memory(const void *start) {
    return holds(pinned, start, 1);
}

void emulator::open_device_memory(bool open) {
    mprotect(arena, round_up(reach, PAGE), open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    auto turn = take_turn();
    size_t offset = GAP;
    for (auto [first, size] : on_device) {
        if (offset + with_gap(bytes) <= (size_t)(first - arena))
            break;
        offset = first - arena + with_gap(size);
    }
    if (!arena || bytes > capacity || offset + with_gap(bytes) > capacity)
        return cudaErrorMemoryAllocation;
    char *start = arena + offset;
    on_device[start] = bytes;
    allocations_made++;
    reach = std::max(reach, offset + with_gap(bytes));
    open_device_memory(true);
    ASAN_UNPOISON_MEMORY_REGION(start, with_gap(bytes));
    memset(start, POISON, with_gap(bytes));
    ASAN_POISON_MEMORY_REGION(start + bytes, with_gap(bytes) - bytes);
    open_device_memory(false);
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    auto turn = take_turn();
    auto found = on_device.find((char *)memory);
    if (found == on_device.end())
        return memory ? cudaErrorInvalidValue : cudaSuccess;
    run_all_queued();
    auto [start, bytes] = *found;
    open_device_memory(true);
    ASAN_UNPOISON_MEMORY_REGION(start, with_gap(bytes));
    if (!std::all_of(start + bytes, start + with_gap(bytes), [](unsigned char byte) { return byte == POISON; }))
        fault("a kernel wrote past the end of an allocation");
    ASAN_POISON_MEMORY_REGION(start, with_gap(bytes));
    open_device_memory(false);
    on_device.erase(found);
    return fault_status();
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    auto turn = take_turn();
    *available = *total = capacity;
    for (auto [first, size] : on_device)
        *available -= with_gap(size);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    auto turn = take_turn();
    *memory = malloc(bytes);
    if (!*memory)
        return cudaErrorMemoryAllocation;
    pinned[(char *)*memory] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    auto turn = take_turn();
    if (memory && !pinned.erase((char *)memory))
        return cudaErrorInvalidValue;
    free(memory);
    return cudaSuccess;
}

static void check_array(const void *start, size_t bytes) {
    auto turn = take_turn();
    if (start && bytes > 0 && !is_device_memory(start, bytes))
        fault("an argument does not lie within one allocation of device memory");
}

void emulator::check_argument(const void *pointer) {
    check_array(pointer, 1);
}

void emulator::check_argument(Matrix matrix) {
    if (matrix.rows > 0)
        check_array(matrix.data, ((matrix.rows - 1) * matrix.stride + matrix.cols) * type_bytes(matrix.type));
}

void emulator::check_argument(const Norm &norm) {
    check_argument(norm.weight);
    check_argument(norm.bias);
}

void emulator::check_argument(const Rope &rope) {
    check_argument(rope.table);
    check_argument(rope.positions);
    check_array(rope.norm_weight, rope.head_size * sizeof(float));
}

void emulator::check_argument(const Quantize &call) {
    int64_t heads = call.in.cols / call.head_size;
    check_argument(call.out);
    check_argument(call.in);
    check_array(call.formats, heads * sizeof(Format));
}

void emulator::check_argument(const Attention &call) {
    for (Matrix matrix : {call.out, call.queries, call.keys, call.values, call.recent_keys, call.recent_values})
        check_argument(matrix);
    check_array(call.log_sum_exp, call.queries.rows * (call.queries.cols / call.head_size) * sizeof(float));
}

void emulator::check_argument(const AttentionMatrix &call) {
    for (Matrix matrix : {call.out, call.queries, call.keys})
        check_argument(matrix);
    check_array(call.figures, call.queries.rows * FIGURE_COUNT * sizeof(float));
    check_array(call.bias, (call.queries.rows + call.keys.rows - 1) * sizeof(float));
}

void emulator::check_argument(const PackedLayer &layer) {
    check_argument(layer.cells);
}

void emulator::check_argument(const PackedAttention &call) {
    check_argument(call.layer);
    check_argument(call.rope);
    check_argument(call.out);
    check_argument(call.queries);
}

void emulator::check_argument(const AttentionGradients &gradients) {
    for (Matrix matrix :
         {gradients.out, gradients.queries, gradients.keys, gradients.values, gradients.far_keys, gradients.far_values})
        check_argument(matrix);
}

void emulator::check_alignment(const void *address, size_t bytes) {
    if ((uintptr_t)address & (bytes - 1))
        fault("misaligned address");
}
