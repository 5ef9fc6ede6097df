// Each thread of a block is a fiber. A lane runs until it needs its warp, and a warp until it needs its block, so that
// threads get as far ahead of each other as they legally can. The order flips from block to block.
#include <sys/mman.h>
#include <ucontext.h>
#include <utility>
#include <vector>

#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/emulator.h"

using namespace emulator;

dim3 threadIdx, blockIdx, blockDim, gridDim;
char *emulator::shared_start;

namespace {

constexpr size_t COPY_BYTES = 16;

// Why a thread has stopped. With none of these, it has ended.
struct Stop {
    WarpInstruction *instruction;
    int barrier_line;
    const std::function<bool()> *until;
    bool operator==(const Stop &) const = default;
};

struct Copy {
    void *to;
    const void *from; // NULL for zeros
};

struct Fiber {
    void *context[5];
    Fiber *next; // to run when this one stops
    Stop stop;
    bool is_released; // from an instruction or a barrier
    std::vector<Copy> copies;
};

Fiber fibers[THREADS_MAX + 1], *const scheduler = &fibers[THREADS_MAX], *running = scheduler;
void *operands_of_lanes[THREADS_MAX / WARP][WARP];
unsigned fiber_count;
char *shared_end;
const std::function<void()> *kernel;
bool backwards;

} // namespace

// swapcontext would make two system calls. The compiler forbids these two built-ins in one function.
[[gnu::noinline, gnu::no_sanitize_address]] static void resume_running() {
    __builtin_longjmp(running->context, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] static void switch_to(Fiber *fiber, const ucontext_t *birth = nullptr) {
    if (__builtin_setjmp(running->context))
        return;
    running = fiber;
    threadIdx.x = fiber - fibers;
    if (birth)
        setcontext(birth);
    resume_running();
}

static void stop_for(Stop stop) {
    running->stop = stop;
    switch_to(running->next);
}

static void fiber_main() {
    switch_to(scheduler);
    while (true) {
        (*kernel)();
        if (!running->copies.empty())
            fault("a thread ended with an asynchronous copy in flight");
        stop_for({});
    }
}

// Writable memory between two pages that are not.
static char *map_guarded(size_t bytes) {
    constexpr size_t GUARD = 64 << 10;
    size_t whole = round_up(bytes, GUARD);
    char *start = (char *)mmap(nullptr, whole + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD;
    mprotect(start, whole, PROT_READ | PROT_WRITE);
    return start + whole - bytes;
}

static void create_fiber() {
    constexpr size_t STACK_BYTES = 128 << 10, CACHE_LINE = 64;
    ucontext_t birth;
    getcontext(&birth);
    birth.uc_stack.ss_sp = map_guarded(STACK_BYTES);
    birth.uc_stack.ss_size = STACK_BYTES - fiber_count % WARP * 7 * CACHE_LINE; // or all would share a few cache sets
    birth.uc_link = nullptr;
    makecontext(&birth, fiber_main, 0);
    switch_to(&fibers[fiber_count++], &birth);
}

void emulator::abandon_running_kernel() {
    if (running != scheduler)
        switch_to(scheduler);
}

void emulator::warp_execute(WarpInstruction *instruction, void *operands) {
    operands_of_lanes[threadIdx.x / WARP][threadIdx.x % WARP] = operands;
    stop_for({instruction, 0, nullptr});
}

void emulator::block_barrier(int line) {
    stop_for({nullptr, line, nullptr});
}

void emulator::wait_until(const std::function<bool()> &condition) {
    if (!condition())
        stop_for({nullptr, 0, &condition});
}

static void release(Fiber *first, unsigned count) {
    for (Fiber *fiber = first; fiber < first + count; fiber++)
        fiber->is_released = true;
}

static bool any_waits(const Fiber *first, unsigned count) {
    return std::any_of(first, first + count, [](const Fiber &fiber) { return fiber.stop.until; });
}

// False if no lane could run.
static bool run_lanes(Fiber *lanes) {
    Fiber *first = scheduler;
    for (int i = 0; i < WARP; i++) {
        Fiber *lane = &lanes[backwards ? i : WARP - 1 - i];
        if (std::exchange(lane->is_released, false) || (lane->stop.until && (*lane->stop.until)()))
            lane->next = std::exchange(first, lane);
    }
    if (first != scheduler)
        switch_to(first);
    return first != scheduler;
}

// Until it reaches a barrier or its end, or waits for other warps. False if it could not run at all.
static bool run_warp(Fiber *lanes) {
    bool has_run = false;
    for (; fault_status() == cudaSuccess && run_lanes(lanes); has_run = true) {
        Stop stop = lanes[0].stop;
        if (any_waits(lanes, WARP))
            continue;
        if (!std::all_of(lanes, lanes + WARP, [&](const Fiber &lane) { return lane.stop == stop; }))
            fault("the lanes of a warp wait at different instructions");
        if (stop.instruction && fault_status() == cudaSuccess) {
            threadIdx.x = lanes - fibers;
            stop.instruction(operands_of_lanes[threadIdx.x / WARP]);
            release(lanes, WARP);
        }
    }
    return has_run;
}

// To the next __syncthreads, or the end.
static void run_warps() {
    release(fibers, blockDim.x);
    do {
        bool some_ran = false;
        for (unsigned first = 0; first < blockDim.x; first += WARP)
            some_ran |= run_warp(&fibers[backwards ? blockDim.x - WARP - first : first]);
        if (!some_ran)
            return fault("the threads of a block wait for each other for ever");
    } while (any_waits(fibers, blockDim.x));
    for (unsigned first = 0; first < blockDim.x; first += WARP)
        if (fibers[first].stop != fibers[0].stop)
            fault("the warps of a block wait at different barriers");
}

static void run_block() {
    memset(shared_start, POISON, shared_end - shared_start);
    backwards = !backwards;
    do
        run_warps();
    while (fibers[0].stop.barrier_line && fault_status() == cudaSuccess);
    check_block_is_idle();
}

void emulator::run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread) {
    // Shared memory ends at a guard page, to within the 16 bytes of its alignment.
    static char *const guard = map_guarded(SHARED_BYTES_MAX) + SHARED_BYTES_MAX;
    shared_start = guard - round_up(config.dynamicSmemBytes, 16);
    shared_end = shared_start + config.dynamicSmemBytes;
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    kernel = &thread;
    while (fiber_count < blockDim.x)
        create_fiber();
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                run_block();
}

void emulator::check_shared_chunk(const void *chunk) {
    check_alignment(chunk, COPY_BYTES);
    if (chunk < shared_start || (const char *)chunk + COPY_BYTES > shared_end)
        fault("an address lies outside the block's shared memory");
}

// The data may land at any time up to the wait, so until then the destination holds neither the old nor the new.
void copy_async(void *shared_to, const void *from, bool readable) {
    check_shared_chunk(shared_to);
    check_alignment(from, COPY_BYTES);
    if (readable && !is_device_memory(from, COPY_BYTES))
        fault("cp.async reads outside device memory");
    memset(shared_to, POISON, COPY_BYTES);
    running->copies.push_back({shared_to, readable ? from : nullptr});
}

void wait_for_copies() {
    static const char zeros[COPY_BYTES] = {};
    for (Copy copy : running->copies)
        memcpy(copy.to, copy.from ? copy.from : zeros, COPY_BYTES);
    running->copies.clear();
}
