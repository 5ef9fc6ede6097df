// Checkpoints whose weights are E4M3 codes, with a scale for the tensor, for each row or for each block.
#pragma once

#include "model/checkpoint.h"

typedef struct {
    int64_t rows, cols;
} BlockShape;

typedef struct {
    const uint8_t *codes; // NULL for weights of another type
    Matrix scales;
    BlockShape block; // that shares a scale; those at the ends may be smaller
} Fp8Weights;

// Refuses every other kind of quantization_config. `block` is for those tensors that have blocks.
bool fp8_read_config(BlockShape *block, json_t *quantization, GError **error);

// `name` is that of the weights.
bool fp8_is_used(const Checkpoint *checkpoint, const char *name);
bool fp8_find(Fp8Weights *weights, const Checkpoint *checkpoint, const char *name, int64_t rows, int64_t cols,
              BlockShape block, GError **error);

// Into a host matrix of any type.
void fp8_decode(Matrix out, const Fp8Weights *weights);
