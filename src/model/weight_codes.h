// Matrices of weights in ggml's types, with the values that llama-quantize gives them without an importance matrix.
#pragma once

#include "base/matrix.h"

typedef enum {
    WEIGHT_F32,
    WEIGHT_F16,
    WEIGHT_BF16,
    WEIGHT_Q8_0,
    WEIGHT_Q4_0,
    WEIGHT_Q5_0,
    WEIGHT_Q5_1,
    WEIGHT_Q4_K,
    WEIGHT_Q5_K,
    WEIGHT_Q6_K,
    WEIGHT_INT4, // not ggml's: 15 levels and an f32 scale for 32 values, which may span rows
    WEIGHT_TYPE_COUNT,
} WeightType;

typedef struct {
    const char *name;
    int ggml_number;
    int block_values, block_bytes;
    int bits; // of a value's code
} WeightTypeInfo;

extern const WeightTypeInfo weight_types[WEIGHT_TYPE_COUNT];

// The blocks of a matrix whose rows follow each other. The last block is filled up with zeros.
typedef struct {
    const uint8_t *bytes; // NULL for weights that are held otherwise
    WeightType type;
} WeightCodes;

static inline size_t weight_codes_bytes(WeightType type, int64_t values) {
    return divide_up(values, weight_types[type].block_values) * weight_types[type].block_bytes;
}

// Both take a host matrix without gaps, of any type.
void weight_codes_encode(uint8_t *bytes, WeightType type, Matrix in);
void weight_codes_decode(Matrix out, WeightCodes codes);
