// Tensor-core products of one chunk's rows, whose operands come in parts.
#pragma once

#include "kernels/cuda/delta.cuh"
#include "kernels/cuda/tile.cuh"

template <typename P, int COLS> struct ChunkTile {
    TileRow<COLS> parts[P::PARTS][CHUNK_ROWS];

    // One warp starts to copy a chunk. What lies outside `from` becomes zero.
    __device__ __forceinline__ void fetch(Parts from, int chunk) {
        from.type = P::TYPE;
        UNROLLED
        for (int part = 0; part < P::PARTS; part++)
            tile_load_async<WARP>(parts[part], part_of(from, part), chunk * CHUNK_ROWS);
    }

    __device__ __forceinline__ float at(int row, int col) const {
        float sum = 0;
        UNROLLED
        for (int part = 0; part < P::PARTS; part++)
            sum += number_load(parts[part][row].values, P::TYPE, col);
        return sum;
    }
};

// Calls visit(i, j) for each of a lane's values.
template <int COLS, typename Visit>
__device__ __forceinline__ void for_values(const Sums<16, COLS> &sums, Visit visit) {
    UNROLLED
    for (int i = 0; i < sums.OWN_ROWS; i++) {
        UNROLLED
        for (int j = 0; j < sums.OWN_COLS; j++)
            visit(i, j);
    }
}

// sums += a b, or a b^T. Products of two parts that are together smaller than the last part are left out.
template <bool TRANSPOSED, int COLS, int DEPTH, typename P, int B_COLS>
__device__ __forceinline__ void add_product(Sums<16, COLS> &sums, Sums<16, DEPTH> a, const ChunkTile<P, B_COLS> &b) {
    static_assert(COLS * DEPTH == CHUNK_ROWS * B_COLS && (TRANSPOSED || COLS == B_COLS));
    // A deep product would be one long chain of dependent steps, so the products of each size get sums of their own.
    constexpr int CHAINS = DEPTH > 16 ? P::PARTS : 1;
    // Tensor cores truncate their sums. In full precision that would show, as a state that shrinks with every chunk.
    constexpr bool ADDS_AFTER = P::PARTS == FullPrecision::PARTS;
    Sums<16, COLS> chains[CHAINS] = {ADDS_AFTER ? Sums<16, COLS>{} : sums};
    int lane = threadIdx.x % WARP;
    UNROLLED
    for (int k = 0; k < DEPTH; k += 16) {
        uint32_t left[P::PARTS][4], right[4];
        UNROLLED
        for (int i = 0; i < P::PARTS * 4; i++) {
            float *pair = &a.pieces[0][k / 8 + i % 4 / 2][i % 2 * 2];
            left[i / 4][i % 4] = take_part<P::TYPE>(pair[0], pair[1]);
        }
        UNROLLED
        for (int part = P::PARTS - 1; part >= 0; part--) {
            UNROLLED
            for (int n = 0; n < COLS / 8; n += 2) {
                if constexpr (TRANSPOSED)
                    load_matrices<false>(right, &b.parts[part][lane / 16 * 8 + lane % 8].values[k + lane / 8 % 2 * 8]);
                else
                    load_matrices<true>(right, &b.parts[part][lane % 16].values[n * 8 + lane / 16 * 8]);
                UNROLLED
                for (int other = P::PARTS - 1 - part; other >= 0; other--) {
                    auto &pieces = chains[(part + other) % CHAINS].pieces[0];
                    multiply_add<P::TYPE>(pieces[n], left[other], right[0], right[1]);
                    multiply_add<P::TYPE>(pieces[n + 1], left[other], right[2], right[3]);
                }
            }
        }
    }
    for_values(sums, [&](int i, int j) {
        float sum = chains[CHAINS - 1].at(i, j);
        UNROLLED
        for (int chain = CHAINS - 2; chain >= 0; chain--)
            sum += chains[chain].at(i, j);
        sums.at(i, j) = ADDS_AFTER ? sums.at(i, j) + sum : sum;
    });
}
