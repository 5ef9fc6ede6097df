#include "pass/block_branch.h"

static const Mixer *start_layer(Pass *pass, const LayerWeights *layer) {
    pass->layer = layer->index;
    if (config_has_latent(pass->config))
        return &latent_mixer;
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

// A parallel MLP comes between the two halves of attention, so that both read the same residual. Experts beside
// attention read a copy of it, and come last, so that the MLP does not read their result.
void block_finish(Pass *pass, const LayerWeights *layer, DeviceArm arm, Matrix residual, int64_t first_row) {
    const ModelConfig *config = pass->config;
    bool routed = config->routed[layer->index], beside = routed && config->family->experts.beside_attention;
    Matrix expert_input = pass->now.inputs[BRANCH_EXPERTS];
    if (beside)
        pass->device->ops.convert(pass->device, expert_input, residual);
    if (config->parallel_residual)
        mlp_add(pass, layer, residual, first_row);
    start_layer(pass, layer)->finish(pass, layer, arm, residual, first_row);
    if (!config->parallel_residual && config_layer_has_mlp(config, layer->index))
        mlp_add(pass, layer, residual, first_row);
    if (routed && !beside && expert_input.data)
        pass->device->ops.convert(pass->device, expert_input, residual);
    if (routed)
        experts_add(pass, layer, residual, beside ? expert_input : residual, first_row);
}

void block_finish_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const Gradients *gradients) {
    const ModelConfig *config = pass->config;
    bool routed = config->routed[layer->index], beside = routed && config->family->experts.beside_attention;
    if (beside)
        pass->device->ops.convert(pass->device, gradients->layer_output, gradients->residual);
    else if (routed)
        experts_backward(pass, layer, gradients, gradients->residual);
    if (!config->parallel_residual && config_layer_has_mlp(config, layer->index))
        mlp_backward(pass, layer, gradients);
    start_layer(pass, layer)->finish_backward(pass, layer, arm, gradients);
    if (config->parallel_residual)
        mlp_backward(pass, layer, gradients);
    if (beside)
        experts_backward(pass, layer, gradients, gradients->layer_output);
}

static AttentionGradients gradients_of_heads(Pass *pass, AttentionGradients made) {
    Matrix *expanded[] = {&made.keys, &made.values, &made.far_keys, &made.far_values};
    for (size_t i = 0; i < G_N_ELEMENTS(expanded); i++)
        *expanded[i] = arena_matrix(&pass->arena, TYPE_F32, pass->rows, made.queries.cols);
    return made;
}

Gradients block_new_gradients(Pass *pass) {
    Arena *arena = &pass->arena;
    const ModelConfig *config = pass->config;
    const Activations *now = &pass->now;
    NumberType type = pass->engine->type;
    int64_t chunk = pass->chunk_rows,
            widest = MAX(MAX(now->projected.cols, now->queries.cols), MAX(now->delta_in.cols, now->mlp_hidden.cols));
    Gradients made = {.residual = pass_new_residual(pass),
                      .attention = {.queries = arena_matrix(arena, TYPE_F32, pass->rows, now->queries.cols),
                                    .keys = pass_new_side(pass, SIDE_KEYS, TYPE_F32),
                                    .values = pass_new_side(pass, SIDE_VALUES, TYPE_F32),
                                    .far_keys = pass_new_side(pass, SIDE_KEYS, TYPE_F32),
                                    .far_values = pass_new_side(pass, SIDE_VALUES, TYPE_F32)},
                      .normed = arena_matrix(arena, TYPE_F32, chunk, config->width),
                      .mlp_activated = arena_matrix(arena, type, chunk, config->mlp_width),
                      .projected = arena_matrix(arena, TYPE_F32, chunk, now->projected.cols),
                      .narrow_residual = arena_matrix(arena, type, chunk, config->width),
                      .narrow = arena_matrix(arena, type, chunk, widest)};
    made.attention.out = pass_new_attended(pass, &made.gated);
    if (config_has_latent(config))
        made.of_heads = gradients_of_heads(pass, made.attention);
    if (config_has_experts(config))
        made.expert_normed = arena_matrix(arena, TYPE_F32, pass->expert_rows, config->width);
    if (config->family->experts.beside_attention)
        made.layer_output = pass_new_residual(pass);
    if (config_has_delta(config)) {
        made.delta_out =
            arena_matrix(arena, TYPE_F32, pass->rows, config->delta.value_heads * config->delta.value_size);
        made.delta_in = arena_matrix(arena, TYPE_F32, pass->rows, now->delta_in.cols);
        made.delta_work =
            arena_allocate(arena, pass->device->ops.delta_work_bytes(pass->device, &config->delta, pass->rows, true));
    }
    return made;
}
