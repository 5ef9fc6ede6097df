// Stands in for the header of the same name, which documents these.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

struct alignas(8) Barrier {
    int32_t awaited_bytes;
    uint8_t count, awaited_threads, phase;
};

namespace emulator {

// Either `a` or `a_descriptor` is the left operand. With `a`, the right one lies transposed.
struct GroupProduct {
    NumberType type;
    int cols;
    bool adds;
    float (*c)[4];
    const uint32_t *a;
    uint64_t a_descriptor, b_descriptor;
};

void product_start(GroupProduct product);
void products_wait(size_t batches_left);

} // namespace emulator

uint32_t shared_address(const void *pointer);

void barrier_init(Barrier &barrier, int count);
void barrier_arrive_and_announce(Barrier &barrier, int bytes);
void barrier_wait(Barrier &barrier, int phase);
void numbered_wait(int number, int threads);
void numbered_pass(int number, int threads);
void copy_box(void *shared_to, const CUtensorMap &map, int x, int y, int z, Barrier &landed);
void products_open();
void products_close();

// A warp's lanes run one after another here, and together on a GPU. So one lane may speak for its warp only because
// the products that it follows are warp-wide.
inline void barrier_arrive(Barrier &barrier) {
    barrier_arrive_and_announce(barrier, 0);
}

template <int COUNT, bool MORE> void set_registers() {
}

template <int BATCHES_LEFT> void products_wait() {
    emulator::products_wait(BATCHES_LEFT);
}

inline void pin(float &) {
}

inline void pin(uint32_t &) {
}

template <NumberType TYPE, int COLS, bool ADDS> void product_start(float (*c)[4], uint64_t a, uint64_t b) {
    emulator::product_start({TYPE, COLS, ADDS, c, nullptr, a, b});
}

template <NumberType TYPE, int COLS> void product_start(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    emulator::product_start({TYPE, COLS, true, c, a, 0, b});
}
