// Latent attention as a layer's mixer. The cache's keys are the rotary keys, and its values the normed latents.
#include "pass/block_branch.h"

// A projection holds the queries or their first product, then the latent, then the rotary key.
static Matrix query_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, 0, projected.cols - layer_cell_count(pass->config) * pass->config->head_size);
}

static Matrix latent_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, query_part(pass, projected).cols, side_width(pass->config, SIDE_VALUES));
}

static Matrix rotary_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, projected.cols - pass->config->head_size, pass->config->head_size);
}

static Norm norm_of(const float *weight) {
    return (Norm){.weight = weight, .epsilon = LATENT_NORM_EPSILON};
}

static Rope query_rope(const Pass *pass, int64_t first, Turn turn) {
    Rope rope = pass_rope(pass, first, turn);
    rope.head_size = config_query_size(pass->config);
    return rope;
}

static Matrix unturned_queries(const Pass *pass, const LayerWeights *layer, Matrix projected) {
    if (!pass->config->latent.query_rank)
        return query_part(pass, projected);
    Matrix normed = pass_scratch(pass->result, projected.rows, pass->config->latent.query_rank);
    Matrix queries = matrix_rows(pass->shaped, 0, projected.rows);
    Norm norm = norm_of(layer->query_norm);
    pass->device->ops.norm(pass->device, normed, query_part(pass, projected), &norm);
    linear_apply(pass->device, queries, normed, &layer->query_up, false);
    return queries;
}

static void project(Pass *pass, const LayerWeights *layer, Matrix residual) {
    Device *device = pass->device;
    const Activations *now = &pass->now;
    Norm norm = norm_of(layer->key_norm);
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(now->projected);
        Rope of_queries = query_rope(pass, first, TURN_FORWARD), of_keys = pass_rope(pass, first, TURN_FORWARD);
        branch_enter((BranchChunk){pass, layer, BRANCH_MIXER, first}, projected, residual);
        device->ops.rope(device, CHUNK(now->queries), unturned_queries(pass, layer, projected), &of_queries);
        device->ops.rope(device, CHUNK(now->exact[SIDE_KEYS]), rotary_part(pass, projected), &of_keys);
        device->ops.norm(device, CHUNK(now->exact[SIDE_VALUES]), latent_part(pass, projected), &norm);
    }
}

static void queries_backward(const Pass *pass, const LayerWeights *layer, const Gradients *gradients, int64_t first) {
    Device *device = pass->device;
    Matrix given = CHUNK(gradients->attention.queries), out = query_part(pass, CHUNK(gradients->projected));
    bool has_rank = pass->config->latent.query_rank;
    Matrix unturned = has_rank ? pass_scratch(gradients->narrow, given.rows, given.cols) : out;
    Rope rope = query_rope(pass, first, TURN_GRADIENT_BACK);
    device->ops.rope(device, unturned, given, &rope);
    if (!has_rank)
        return;
    Norm norm = norm_of(layer->query_norm);
    device->ops.matmul(device, out, unturned, &layer->query_up.transposed, NULL, false);
    device->ops.norm_backward(device, out, out, query_part(pass, CHUNK(pass->now.projected)), &norm, false);
}

static void project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    Device *device = pass->device;
    Norm norm = norm_of(layer->key_norm);
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(gradients->projected);
        Rope rope = pass_rope(pass, first, TURN_GRADIENT_BACK);
        queries_backward(pass, layer, gradients, first);
        device->ops.rope(device, rotary_part(pass, projected), CHUNK(gradients->attention.keys), &rope);
        device->ops.norm_backward(device, latent_part(pass, projected), CHUNK(gradients->attention.values),
                                  latent_part(pass, CHUNK(pass->now.projected)), &norm, false);
        branch_enter_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, gradients, projected);
    }
}

static Matrix unpadded_scratch(const Pass *pass, Matrix buffer, Matrix padded) {
    return pass_scratch(buffer, padded.rows, pass->config->heads * pass->config->latent.value_size);
}

static void finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row) {
    attend(pass, layer, arm, first_row);
    FOR_CHUNKS(first, first_row) {
        Matrix padded = CHUNK(pass->now.attended), result = unpadded_scratch(pass, pass->result, padded);
        expansion_unpad(&pass->expansion, result, padded);
        branch_leave((BranchChunk){pass, layer, BRANCH_MIXER, first}, residual, result);
    }
}

static void finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients) {
    FOR_CHUNKS(first, 0) {
        Matrix padded = CHUNK(gradients->of_heads.out), result = unpadded_scratch(pass, gradients->narrow, padded);
        branch_leave_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, result, gradients);
        expansion_pad(&pass->expansion, padded, result);
    }
    attend_backward(pass, layer, arm, &gradients->of_heads);
    expansion_backward(&pass->expansion, &gradients->attention, &gradients->of_heads, &layer->expansion);
}

const Mixer latent_mixer = {project, finish, finish_backward, project_backward};
