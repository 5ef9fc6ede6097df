// A layer in two halves, cut at the cache, so that one projection can serve several arms; and the same halves
// backwards. A layer without a cache does all its work in the second half.
#pragma once

#include "pass/storage.h"

// Fills the pass's queries and exact keys and values.
void block_project(Pass *pass, const LayerWeights *layer, Matrix residual);

// After that, the keys that the queries meet under an exact arm: [rows, KV heads or heads * query size].
Matrix block_exact_keys(Pass *pass, const LayerWeights *layer, DeviceArm exact);

// Stores those keys and values as the arm does, then adds the layer's branches to the residual. Its rows before
// `first_row` are of no use afterwards.
void block_finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row);

// Gradients, each named for what it is the gradient of.
typedef struct {
    Matrix residual;
    Matrix layer_output; // if experts run beside attention
    AttentionGradients attention;
    AttentionGradients of_heads; // of latent attention's expanded keys and values; `attention` has the cached ones
    Matrix gated;                // attention.out is its right half
    Matrix delta_out, delta_in;
    void *delta_work;
    Matrix normed, mlp_activated, projected; // [chunk rows, ...]
    Matrix expert_normed;                    // [expert rows, width]
    Matrix narrow_residual, narrow;          // the same, as operands; the second is for pass_scratch
} Gradients;

Gradients block_new_gradients(Pass *pass);

// For a batch of one sample, whose activations are those of this layer under `arm`. That is an exact arm, whose recent
// window says which reads are far. The first fills the attention's gradients; the second completes the residual's.
void block_finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients);
void block_project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients);
