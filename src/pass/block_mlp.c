#include "pass/block_branch.h"

void mlp_add(Pass *pass, const LayerWeights *layer, Matrix residual, int64_t first_row) {
    FOR_CHUNKS(first, first_row) {
        BranchChunk chunk = {pass, layer, BRANCH_MLP, first};
        Matrix kept = CHUNK(pass->now.mlp_hidden), hidden = pass->wide_hidden.rows ? CHUNK(pass->wide_hidden) : kept;
        Matrix activated = pass_scratch(pass->result, hidden.rows, pass->config->mlp_width);
        branch_enter(chunk, hidden, residual);
        pass->device->ops.activate(pass->device, activated, hidden, pass->config->activation);
        device_narrow(pass->device, kept, hidden);
        branch_leave(chunk, residual, activated);
    }
}

void mlp_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    FOR_CHUNKS(first, 0) {
        BranchChunk chunk = {pass, layer, BRANCH_MLP, first};
        Matrix in = CHUNK(pass->now.mlp_hidden), activated = CHUNK(gradients->mlp_activated);
        Matrix hidden = pass_scratch(gradients->narrow, in.rows, in.cols);
        branch_leave_backward(chunk, activated, gradients);
        pass->device->ops.activate_backward(pass->device, hidden, activated, in, pass->config->activation);
        branch_enter_backward(chunk, gradients, hidden);
    }
}
