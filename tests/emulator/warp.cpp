// The warp-wide instructions. In the PTX ISA's terms a lane's groupID is lane / 4, and its threadID_in_group lane % 4.
#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/emulator.h"

using namespace emulator;

namespace {

struct Shuffle {
    uint64_t given, taken;
    int step;
};

struct MatrixLoad {
    uint32_t *to;
    const uint16_t *row;
};

struct Product {
    float *c;
    uint32_t a_then_b[6];
};

} // namespace

static void shuffle(void *const *operands) {
    auto *lanes = (Shuffle *const *)operands;
    for (int lane = 0; lane < WARP; lane++)
        lanes[lane]->taken = lanes[(lane ^ lanes[lane]->step) % WARP]->given;
}

uint64_t emulator::shuffle_xor(unsigned lanes, uint64_t value, int step) {
    if (lanes != 0xFFFFFFFF)
        fault("only shuffles of a whole warp are emulated");
    Shuffle operands = {value, 0, step};
    warp_execute(shuffle, &operands);
    return operands.taken;
}

template <bool TRANSPOSED> static void ldmatrix(void *const *operands) {
    auto *lanes = (MatrixLoad *const *)operands;
    for (int matrix = 0; matrix < 4; matrix++) {
        MatrixLoad *const *rows = lanes + 8 * matrix;
        unsigned banks = 0; // in groups of four
        for (int row = 0; row < 8; row++)
            banks |= 1u << (uintptr_t)rows[row]->row / 16 % 8;
        if (banks != 0xFF)
            fault("ldmatrix has a bank conflict"); // legal, but at least twice as slow
        auto value = [&](int row, int col) -> uint32_t {
            return TRANSPOSED ? rows[col]->row[row] : rows[row]->row[col];
        };
        for (int lane = 0; lane < WARP; lane++)
            lanes[lane]->to[matrix] = value(lane / 4, lane % 4 * 2) | value(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

void emulator::load_matrices(bool transposed, uint32_t *to, const void *shared_row) {
    check_shared_chunk(shared_row);
    MatrixLoad operands = {to, (const uint16_t *)shared_row};
    warp_execute(transposed ? ldmatrix<true> : ldmatrix<false>, &operands);
}

// m16n8k16, with a row-major and b column-major.
// Its indexes are fixed, and checking them took a quarter of a sanitized run.
[[gnu::no_sanitize("address", "undefined"), gnu::noinline]]
static void add_product(float (&product)[16][8], const float (&a)[16][16], const float (&b)[16][8]) {
    for (int k = 0; k < 16; k++)
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 8; n++)
                product[m][n] += a[m][k] * b[k][n];
}

template <NumberType TYPE> static void mma(void *const *operands) {
    auto *lanes = (Product *const *)operands;
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
        int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++)
            a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = number_load(lanes[lane]->a_then_b, TYPE, i);
        for (int i = 0; i < 4; i++)
            b[pair + i % 2 + i / 2 * 8][group] = number_load(lanes[lane]->a_then_b, TYPE, 8 + i);
    }
    add_product(product, a, b);
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            lanes[lane]->c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

void emulator::multiply_add(NumberType type, float *c, const uint32_t *a, uint32_t b_low, uint32_t b_high) {
    Product operands = {c, {a[0], a[1], a[2], a[3], b_low, b_high}};
    warp_execute(type == TYPE_F16 ? mma<TYPE_F16> : mma<TYPE_BF16>, &operands);
}
