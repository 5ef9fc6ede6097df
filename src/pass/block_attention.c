// Attention as a layer's mixer, with or without a sigmoid gate on its output.
#include "pass/block_branch.h"

// The columns of a projection that hold the queries, the gates, or the keys or the values.
static Matrix query_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, 0, pass->now.queries.cols);
}

static Matrix gate_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, pass->now.queries.cols, pass->now.queries.cols);
}

static Matrix side_part(const Pass *pass, Matrix projected, Side side) {
    int64_t cols = pass->now.exact[side].cols;
    return matrix_cols(projected, projected.cols - (SIDE_COUNT - side) * cols, cols);
}

static Matrix left_half(Matrix gated) {
    return matrix_cols(gated, 0, gated.cols / 2);
}

// The projection after any norms that span all heads. Those of single heads are part of `rope`.
static Matrix after_whole_norms(const Pass *pass, const LayerWeights *layer, Matrix projected) {
    if (!pass->config->family->whole_norms)
        return projected;
    Device *device = pass->device;
    Matrix out = matrix_rows(pass->shaped, 0, projected.rows);
    Norm norm = {.weight = layer->query_norm, .epsilon = pass->config->norm_epsilon};
    device->ops.norm(device, query_part(pass, out), query_part(pass, projected), &norm);
    norm.weight = layer->key_norm;
    device->ops.norm(device, side_part(pass, out, SIDE_KEYS), side_part(pass, projected, SIDE_KEYS), &norm);
    device->ops.convert(device, side_part(pass, out, SIDE_VALUES), side_part(pass, projected, SIDE_VALUES));
    return out;
}

static Matrix after_clipping(const Pass *pass, Matrix projected) {
    if (pass->config->clip == 0)
        return projected;
    Matrix out = matrix_rows(pass->shaped, 0, projected.rows);
    pass->device->ops.clip(pass->device, out, projected, pass->config->clip, false);
    return out;
}

static void project(Pass *pass, const LayerWeights *layer, Matrix residual) {
    Device *device = pass->device;
    const Activations *now = &pass->now;
    bool whole_norms = pass->config->family->whole_norms;
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(now->projected);
        branch_enter((BranchChunk){pass, layer, BRANCH_MIXER, first}, projected, residual);
        projected = after_clipping(pass, after_whole_norms(pass, layer, projected));
        Rope rope = pass_rope(pass, first, TURN_FORWARD);
        rope.norm_weight = whole_norms ? NULL : layer->query_norm;
        device->ops.rope(device, CHUNK(now->queries), query_part(pass, projected), &rope);
        rope.norm_weight = whole_norms ? NULL : layer->key_norm;
        device->ops.rope(device, CHUNK(now->exact[SIDE_KEYS]), side_part(pass, projected, SIDE_KEYS), &rope);
        device->ops.convert(device, CHUNK(now->exact[SIDE_VALUES]), side_part(pass, projected, SIDE_VALUES));
        if (now->gated.data)
            device->ops.convert(device, left_half(CHUNK(now->gated)), gate_part(pass, projected));
    }
}

// Of queries or keys, in place.
static void norm_back(const Pass *pass, Matrix gradient, Matrix in, const float *weight) {
    Norm norm = {.weight = weight, .epsilon = pass->config->norm_epsilon};
    int64_t size = pass->config->family->whole_norms ? in.cols : pass->config->head_size;
    for (int64_t col = 0; weight && col < in.cols; col += size) {
        Matrix part = matrix_cols(gradient, col, size);
        pass->device->ops.norm_backward(pass->device, part, part, matrix_cols(in, col, size), &norm, false);
    }
}

static void project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    Device *device = pass->device;
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(gradients->projected), in = CHUNK(pass->now.projected);
        Rope rope = pass_rope(pass, first, TURN_GRADIENT_BACK);
        device->ops.rope(device, query_part(pass, projected), CHUNK(gradients->attention.queries), &rope);
        device->ops.rope(device, side_part(pass, projected, SIDE_KEYS), CHUNK(gradients->attention.keys), &rope);
        device->ops.convert(device, side_part(pass, projected, SIDE_VALUES), CHUNK(gradients->attention.values));
        if (pass->config->clip > 0)
            device->ops.clip(device, projected, after_whole_norms(pass, layer, in), pass->config->clip, true);
        norm_back(pass, query_part(pass, projected), query_part(pass, in), layer->query_norm);
        norm_back(pass, side_part(pass, projected, SIDE_KEYS), side_part(pass, in, SIDE_KEYS), layer->key_norm);
        if (gradients->gated.data)
            device->ops.convert(device, gate_part(pass, projected), left_half(CHUNK(gradients->gated)));
        branch_enter_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, gradients, projected);
    }
}

static void finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row) {
    Device *device = pass->device;
    attend(pass, layer, arm, first_row);
    FOR_CHUNKS(first, first_row) {
        Matrix result = CHUNK(pass->now.attended);
        if (pass->now.gated.data) {
            result = pass_scratch(pass->result, result.rows, result.cols);
            device->ops.activate(device, result, CHUNK(pass->now.gated), ACTIVATION_SIGMOID);
        }
        branch_leave((BranchChunk){pass, layer, BRANCH_MIXER, first}, residual, result);
    }
}

static void finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients) {
    Device *device = pass->device;
    FOR_CHUNKS(first, 0) {
        Matrix result = CHUNK(gradients->attention.out);
        if (gradients->gated.data)
            result = pass_scratch(gradients->narrow, result.rows, result.cols);
        branch_leave_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, result, gradients);
        if (gradients->gated.data)
            device->ops.activate_backward(device, CHUNK(gradients->gated), result, CHUNK(pass->now.gated),
                                          ACTIVATION_SIGMOID);
    }
    attend_backward(pass, layer, arm, &gradients->attention);
}

const Mixer attention_mixer = {project, finish, finish_backward, project_backward};
