#include "pass/block_branch.h"

static const Mixer *start_layer(Pass *pass, const LayerWeights *layer) {
    pass->layer = layer->index;
    return config_layer_is_cached(pass->config, layer->index) ? &attention_mixer : &delta_mixer;
}

void block_project(Pass *pass, const LayerWeights *layer, Matrix residual) {
    const Mixer *mixer = start_layer(pass, layer);
    if (mixer->project)
        mixer->project(pass, layer, residual);
}

void block_project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    start_layer(pass, layer)->project_backward(pass, layer, gradients);
}

// A parallel MLP comes between the two halves of attention, so that both read the same residual.
void block_finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row) {
    if (pass->config->parallel_residual)
        mlp_add(pass, layer, residual, first_row);
    start_layer(pass, layer)->finish(pass, layer, arm, residual, first_row);
    if (!pass->config->parallel_residual)
        mlp_add(pass, layer, residual, first_row);
}

void block_finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients) {
    if (!pass->config->parallel_residual)
        mlp_backward(pass, layer, gradients);
    start_layer(pass, layer)->finish_backward(pass, layer, arm, gradients);
    if (pass->config->parallel_residual)
        mlp_backward(pass, layer, gradients);
}

Gradients block_new_gradients(Pass *pass) {
    Arena *arena = &pass->arena;
    const ModelConfig *config = pass->config;
    const Activations *now = &pass->now;
    NumberType type = pass->engine->type;
    int64_t chunk = pass->chunk_rows, widest = MAX(MAX(now->projected.cols, now->delta_in.cols), now->mlp_hidden.cols);
    Gradients made = {.residual = pass_new_residual(pass),
                      .attention = {.queries = arena_matrix(arena, TYPE_F32, pass->rows, now->queries.cols),
                                    .keys = pass_new_side(pass, TYPE_F32),
                                    .values = pass_new_side(pass, TYPE_F32),
                                    .far_keys = pass_new_side(pass, TYPE_F32),
                                    .far_values = pass_new_side(pass, TYPE_F32)},
                      .normed = arena_matrix(arena, TYPE_F32, chunk, config->width),
                      .mlp_activated = arena_matrix(arena, now->mlp_hidden.type, chunk, config->mlp_width),
                      .projected = arena_matrix(arena, TYPE_F32, chunk, now->projected.cols),
                      .narrow_residual = arena_matrix(arena, type, chunk, config->width),
                      .narrow = arena_matrix(arena, type, chunk, widest)};
    made.attention.out = pass_new_attended(pass, &made.gated);
    if (config_has_delta(config)) {
        made.delta_out =
            arena_matrix(arena, TYPE_F32, pass->rows, config->delta.value_heads * config->delta.value_size);
        made.delta_in = arena_matrix(arena, TYPE_F32, pass->rows, now->delta_in.cols);
        made.delta_work =
            arena_allocate(arena, pass->device->ops.delta_work_bytes(pass->device, &config->delta, pass->rows, true));
    }
    return made;
}
