// The linear modules that share an input, read as one matrix.
#pragma once

#include "model/fp8.h"
#include "model/weight_codes.h"

// What a model's linear modules are rounded to as they are read. The embedding and the head stay as they are.
typedef enum { STORAGE_NATIVE, STORAGE_NF4, STORAGE_NF4_DOUBLE } WeightStorage;

// For a value of --weights.
WeightStorage weight_storage_named(const char *name);

// Views into a checkpoint.
typedef struct {
    Matrix weights; // only a shape if they are in `fp8` or `codes`
    Fp8Weights fp8;
    WeightCodes codes;
    Matrix bias; // one row, or none
    // If above 0, the rows take turns among that many roles, `role_rows` at a time, and are read one role after
    // another.
    int roles, role_rows;
    bool is_transposed;    // `weights` is [inputs, outputs]
    bool is_never_rounded; // by a WeightStorage
} Module;

enum { PRODUCT_MODULES_MAX = 4 };

typedef struct {
    Module modules[PRODUCT_MODULES_MAX];
    int count;
} Product;

// Host matrices to be stacked. The weights' rows are padded to a multiple of 8.
typedef struct {
    GArray *weights, *biases; // of Matrix
    GPtrArray *decoded;       // the memory of those that are not the checkpoint's
} Stack;

// `type` is what the caller will round the weights to.
Stack product_read(const Product *product, WeightStorage storage, NumberType type);
void stack_clear(Stack *stack);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Stack, stack_clear)

// Of what product_read gives, without reading it.
typedef struct {
    int64_t outputs, inputs;
    bool has_bias;
    bool is_bf16;         // all of it, whatever type is asked for
    size_t staging_bytes; // of host memory, at most: the checkpoint's pages, and what is decoded
} ProductShape;

ProductShape product_shape(const Product *product, WeightStorage storage);

// Calls checkpoint_let_go on its tensors.
void product_let_go(const Product *product, const Checkpoint *checkpoint);
