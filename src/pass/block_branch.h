// The branches that a layer adds to the residual. Each is a norm, a projection in, work of its own kind, a projection
// out and perhaps another norm.
#pragma once

#include "pass/block.h"

// A mixer's share of the four functions of block.h.
typedef struct {
    void (*project)(Pass *pass, const LayerWeights *layer, Matrix residual); // may be NULL
    void (*finish)(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row);
    void (*finish_backward)(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients);
    void (*project_backward)(Pass *pass, const LayerWeights *layer, const Gradients *gradients);
} Mixer;

extern const Mixer attention_mixer, latent_mixer, delta_mixer;

// What both kinds of attention do between their projections: from the pass's queries, and its keys and values as the
// arm stores them, to `attended`; and back.
void attend(Pass *pass, const LayerWeights *layer, DeviceArm arm, int64_t first_row);
void attend_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const AttentionGradients *gradients);

void mlp_add(Pass *pass, const LayerWeights *layer, Matrix residual, int64_t first_row);
void mlp_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients);

// `input` may be the residual, and `given` its gradient.
void experts_add(Pass *pass, const LayerWeights *layer, Matrix residual, Matrix input, int64_t first_row);
void experts_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients, Matrix given);

#define FOR_CHUNKS(first, from) for (int64_t first = (from); (first) < pass->rows; (first) += pass->chunk_rows)
#define CHUNK(matrix) pass_chunk(pass, matrix, first)

// One branch of a layer, on the chunk that starts at row `first`. Only `residual` has all of the pass's rows.
typedef struct {
    Pass *pass;
    const LayerWeights *layer;
    Branch branch;
    int64_t first;
} BranchChunk;

void branch_enter(BranchChunk chunk, Matrix projected, Matrix residual);
void branch_leave(BranchChunk chunk, Matrix residual, Matrix result);

// The first reads the residual's gradient, and the second adds to it.
void branch_leave_backward(BranchChunk chunk, Matrix result_gradient, const Gradients *gradients);
void branch_enter_backward(BranchChunk chunk, const Gradients *gradients, Matrix projected_gradient);
