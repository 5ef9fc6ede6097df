#include "pass/block.h"

#define FOR_CHUNKS(first, from) for (int64_t first = (from); (first) < pass->rows; (first) += pass->chunk_rows)
#define CHUNK(matrix) pass_chunk(pass, matrix, first)

static Matrix normalize(Pass *pass, Matrix x, const Norm *norm) {
    Matrix normed = matrix_rows(pass->normed, 0, x.rows);
    pass->device->ops.norm(pass->device, normed, x, norm);
    return normed;
}

static void multiply_back(Pass *pass, Matrix in_gradient, Matrix out_gradient, const Linear *linear) {
    pass->device->ops.matmul(pass->device, in_gradient, out_gradient, &linear->transposed, NULL, false);
}

// The columns of a projection that hold the queries, or the keys or the values.
static Matrix query_part(const Pass *pass, Matrix projected) {
    return matrix_cols(projected, 0, pass->now.queries.cols);
}

static Matrix side_part(const Pass *pass, Matrix projected, Side side) {
    int64_t cols = pass->now.exact[side].cols;
    return matrix_cols(projected, pass->now.queries.cols + side * cols, cols);
}

void block_project(Pass *pass, const LayerWeights *layer, Matrix residual) {
    Device *device = pass->device;
    const Activations *now = &pass->now;
    pass->layer = layer->index;
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(now->projected);
        if (now->input.data)
            device->ops.convert(device, CHUNK(now->input), CHUNK(residual));
        linear_apply(device, projected, normalize(pass, CHUNK(residual), &layer->attention_norm), &layer->qkv, false);
        Rope rope = pass_rope(pass, first, TURN_FORWARD);
        rope.norm_weight = layer->query_norm;
        device->ops.rope(device, CHUNK(now->queries), query_part(pass, projected), &rope);
        rope.norm_weight = layer->key_norm;
        device->ops.rope(device, CHUNK(now->exact[SIDE_KEYS]), side_part(pass, projected, SIDE_KEYS), &rope);
        device->ops.convert(device, CHUNK(now->exact[SIDE_VALUES]), side_part(pass, projected, SIDE_VALUES));
    }
}

static void turn_back(Pass *pass, Matrix in_gradient, Matrix out_gradient, Matrix in, const float *norm_weight,
                      int64_t first) {
    Rope rope = pass_rope(pass, first, TURN_GRADIENT_BACK);
    pass->device->ops.rope(pass->device, in_gradient, out_gradient, &rope);
    Norm norm = {.weight = norm_weight, .epsilon = rope.norm_epsilon};
    for (int64_t col = 0; norm_weight && col < in.cols; col += rope.head_size) {
        Matrix head = matrix_cols(in_gradient, col, rope.head_size);
        pass->device->ops.norm_backward(pass->device, head, head, matrix_cols(in, col, rope.head_size), &norm, false);
    }
}

void block_project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    Device *device = pass->device;
    FOR_CHUNKS(first, 0) {
        Matrix projected = CHUNK(gradients->projected), in = CHUNK(pass->now.projected),
               normed = CHUNK(gradients->normed);
        turn_back(pass, query_part(pass, projected), CHUNK(gradients->attention.queries), query_part(pass, in),
                  layer->query_norm, first);
        turn_back(pass, side_part(pass, projected, SIDE_KEYS), CHUNK(gradients->attention.keys),
                  side_part(pass, in, SIDE_KEYS), layer->key_norm, first);
        device->ops.convert(device, side_part(pass, projected, SIDE_VALUES), CHUNK(gradients->attention.values));
        multiply_back(pass, normed, device_narrow(device, CHUNK(gradients->narrow_projected), projected), &layer->qkv);
        device->ops.norm_backward(device, CHUNK(gradients->residual), normed, CHUNK(pass->now.input),
                                  &layer->attention_norm, true);
    }
}

// For the rows from `start` on of the sample whose rows start at `first`.
static Attention attention_call(Pass *pass, int layer, DeviceArm arm, int64_t first, int64_t start, int64_t length) {
    Attention call = {.out = matrix_rows(pass->now.attended, first + start, length - start),
                      .queries = matrix_rows(pass->now.queries, first + start, length - start),
                      .log_sum_exp =
                          pass->now.log_sum_exp ? pass->now.log_sum_exp + (first + start) * pass->config->heads : NULL,
                      .start = start,
                      .head_size = pass->config->head_size,
                      .window = pass->config->windows[layer],
                      .scale = 1 / sqrtf((float)pass->config->head_size)};
    storage_read(&call, pass, arm, layer, first, length);
    bool exact = arm_is_exact(arm.arm, layer, SIDE_KEYS) && arm_is_exact(arm.arm, layer, SIDE_VALUES);
    call.recent = exact ? 0 : arm.arm->spared.recent;
    return call;
}

void block_finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row) {
    Device *device = pass->device;
    const Activations *now = &pass->now;
    for (int64_t sample = 0, first = 0; sample < pass->batch.count; first += batch_length(pass->batch, sample++)) {
        int64_t length = batch_length(pass->batch, sample), start = MAX(first_row - first, 0);
        if (start < length) {
            Attention call = attention_call(pass, layer->index, arm, first, start, length);
            device->ops.attention(device, &call);
        }
    }
    FOR_CHUNKS(first, first_row) {
        Matrix x = CHUNK(residual), hidden = CHUNK(now->mlp_hidden), activated = CHUNK(pass->mlp_activated);
        if (!pass->config->parallel_residual)
            linear_apply(device, x, CHUNK(now->attended), &layer->attention_out, true);
        if (now->middle.data)
            device->ops.convert(device, CHUNK(now->middle), x);
        linear_apply(device, hidden, normalize(pass, x, &layer->mlp_norm), &layer->mlp_in, false);
        if (pass->config->parallel_residual)
            linear_apply(device, x, CHUNK(now->attended), &layer->attention_out, true);
        device->ops.activate(device, activated, hidden, pass->config->activation);
        linear_apply(device, x, activated, &layer->mlp_out, true);
    }
}

void block_finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients) {
    Device *device = pass->device;
    pass->layer = layer->index;
    FOR_CHUNKS(first, 0) {
        Matrix x = CHUNK(gradients->residual), narrow = device_narrow(device, CHUNK(gradients->narrow_residual), x);
        Matrix activated = CHUNK(gradients->mlp_activated), hidden = CHUNK(gradients->mlp_hidden);
        Matrix normed = CHUNK(gradients->normed), attended = CHUNK(gradients->attention.out);
        multiply_back(pass, activated, narrow, &layer->mlp_out);
        device->ops.activate_backward(device, hidden, activated, CHUNK(pass->now.mlp_hidden), pass->config->activation);
        if (pass->config->parallel_residual)
            multiply_back(pass, attended, narrow, &layer->attention_out);
        multiply_back(pass, normed, hidden, &layer->mlp_in);
        device->ops.norm_backward(device, x, normed, CHUNK(pass->now.middle), &layer->mlp_norm, true);
        if (!pass->config->parallel_residual)
            multiply_back(pass, attended, device_narrow(device, CHUNK(gradients->narrow_residual), x),
                          &layer->attention_out);
    }
    Attention call = attention_call(pass, layer->index, arm, 0, 0, pass->rows);
    call.recent = arm.arm->spared.recent;
    device->ops.attention_backward(device, &call, &gradients->attention);
}

Gradients block_new_gradients(Pass *pass) {
    Arena *arena = &pass->arena;
    const Activations *now = &pass->now;
    NumberType type = pass->engine->type;
    int64_t chunk = pass->chunk_rows;
    return (Gradients){.residual = pass_new_residual(pass),
                       .attention = {.out = arena_matrix(arena, type, pass->rows, now->queries.cols),
                                     .queries = arena_matrix(arena, TYPE_F32, pass->rows, now->queries.cols),
                                     .keys = pass_new_side(pass, TYPE_F32),
                                     .values = pass_new_side(pass, TYPE_F32),
                                     .far_keys = pass_new_side(pass, TYPE_F32),
                                     .far_values = pass_new_side(pass, TYPE_F32)},
                       .narrow_residual = arena_matrix(arena, type, chunk, pass->config->width),
                       .normed = arena_matrix(arena, TYPE_F32, chunk, pass->config->width),
                       .mlp_activated = arena_matrix(arena, now->mlp_hidden.type, chunk, pass->config->mlp_width),
                       .mlp_hidden = arena_matrix(arena, type, chunk, now->mlp_hidden.cols),
                       .projected = arena_matrix(arena, TYPE_F32, chunk, now->projected.cols),
                       .narrow_projected = arena_matrix(arena, type, chunk, now->projected.cols)};
}
