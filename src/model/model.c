#include "model/model.h"

#include "model/encoder_decoder.h"
#include "model/expert_tensors.h"

static Matrix find_vector(Binder binder, const char *name, const char *suffix, int64_t size) {
    return binder_find(binder, name, suffix, checkpoint_shape(0, size));
}

static NormTensors find_norm(Binder binder, const char *name, int size) {
    NormTensors norm = {0};
    if (name)
        norm.weight = find_vector(binder, name, ".weight", size);
    if (name && binder.config->family->norm_biases)
        norm.bias = find_vector(binder, name, ".bias", size);
    return norm;
}

static void bind_attention(Binder binder, LayerTensors *layer) {
    const ModelConfig *config = binder.config;
    const TensorNames *names = &config->family->names;
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER];
    int size = config->head_size, queries = config->heads * size, keys = config->kv_heads * size;
    int roles = names->fused_by_head ? 3 : config->family->gated_attention ? 2 : 1;
    binder_add_module(binder, &mixer->in, names->fused_by_head ? names->fused_by_head : names->query, roles * queries,
                      config->width, config->qkv_bias);
    mixer->in.modules[0].roles = roles > 1 ? roles : 0;
    mixer->in.modules[0].role_rows = size;
    binder_add_module(binder, &mixer->in, names->fused_by_role, queries + 2 * keys, config->width, config->qkv_bias);
    binder_add_module(binder, &mixer->in, names->key, keys, config->width, config->qkv_bias);
    binder_add_module(binder, &mixer->in, names->value, keys, config->width, config->qkv_bias);
    binder_add_module(binder, &mixer->out, names->attention_out, config->width, queries, config->out_bias);
    layer->query_norm = find_norm(binder, names->query_norm, config->family->whole_norms ? queries : size);
    layer->key_norm = find_norm(binder, names->key_norm, config->family->whole_norms ? keys : size);
}

static void bind_latent(Binder binder, LayerTensors *layer) {
    const ModelConfig *config = binder.config;
    const TensorNames *names = &config->family->names;
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER];
    LatentShape shape = config->latent;
    int rank = shape.query_rank, queries = config->heads * config_query_size(config),
        latent = shape.parts * config->head_size;
    binder_add_module(binder, &mixer->in, rank ? names->query_down : names->query, rank ? rank : queries, config->width,
                      false);
    binder_add_module(binder, &mixer->in, names->key, latent + config->head_size, config->width, false);
    binder_add_module(binder, &layer->query_up, rank ? names->query_up : NULL, queries, rank, false);
    binder_add_module(binder, &layer->expansion, names->expansion,
                      config->heads * (shape.plain_size + shape.value_size), latent, false);
    binder_add_module(binder, &mixer->out, names->attention_out, config->width, config->heads * shape.value_size,
                      false);
    layer->query_norm = find_norm(binder, rank ? names->query_norm : NULL, rank);
    layer->key_norm = find_norm(binder, names->key_norm, latent);
}

static void bind_delta(Binder binder, LayerTensors *layer) {
    const DeltaRule *rule = &binder.config->delta;
    const TensorNames *names = &binder.config->family->names;
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER];
    int width = binder.config->width, heads = rule->value_heads, values = heads * rule->value_size;
    const int rows[] = {delta_channels(rule), values, heads, heads};
    for (size_t i = 0; i < G_N_ELEMENTS(rows); i++)
        binder_add_module(binder, &mixer->in, names->delta.in[i], rows[i], width, false);
    binder_add_module(binder, &mixer->out, names->delta.out, width, values, false);
    layer->delta.filter =
        binder_find(binder, names->delta.filter, ".weight", json_pack("[iii]", rows[0], 1, rule->taps));
    layer->delta.decay_log = find_vector(binder, names->delta.decay_log, "", heads);
    layer->delta.decay_bias = find_vector(binder, names->delta.decay_bias, "", heads);
    layer->delta.norm_weight = find_vector(binder, names->delta.norm, ".weight", rule->value_size);
}

static void bind_layer(Binder binder, LayerTensors *layer, int index) {
    const ModelConfig *config = binder.config;
    const TensorNames *names = &config->family->names;
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER], *mlp = &layer->branches[BRANCH_MLP];
    g_autofree char *prefix = g_strdup_printf("%s%s.%d.", binder.prefix, names->layers, index);
    binder.prefix = prefix;
    mixer->norm = find_norm(binder, names->mixer_norm, config->width);
    mixer->post_norm = find_norm(binder, names->mixer_post_norm, config->width);
    (config_has_latent(config)               ? bind_latent
     : config_layer_is_cached(config, index) ? bind_attention
                                             : bind_delta)(binder, layer);
    if (config->routed[index]) {
        layer->branches[BRANCH_EXPERTS].norm = find_norm(binder, names->experts.norm, config->width);
        expert_tensors_bind(layer->banks, binder);
    }
    if (!config_layer_has_mlp(config, index))
        return;
    mlp->norm = find_norm(binder, names->mlp_norm, config->width);
    mlp->post_norm = find_norm(binder, names->mlp_post_norm, config->width);
    binder_add_module(binder, &mlp->in, names->gate, config->mlp_width, config->width, config->mlp_bias);
    binder_add_module(binder, &mlp->in, names->up, config->mlp_width, config->width, config->mlp_bias);
    binder_add_module(binder, &mlp->out, names->down, config->width, config->mlp_width, config->mlp_bias);
}

// The first one if the checkpoint fits none, so that the error names the usual tensors.
static const Layout *find_layout(const Checkpoint *checkpoint, const TensorNames *names) {
    for (const Layout *layout = names->layouts; layout->body; layout++) {
        g_autofree char *name = g_strconcat(layout->body, names->final_norm, ".weight", NULL);
        if (checkpoint_has(checkpoint, name))
            return layout;
    }
    return names->layouts;
}

// A checkpoint with tied matrices holds one of the two, or both.
static Matrix find_vocabulary_matrix(Binder binder, const char *own, const char *twin) {
    const ModelConfig *config = binder.config;
    bool borrowed =
        config->tied_head && !checkpoint_has(binder.checkpoint, own) && checkpoint_has(binder.checkpoint, twin);
    binder.prefix = "";
    return binder_find(binder, borrowed ? twin : own, "", checkpoint_shape(config->vocabulary, config->width));
}

static void bind_decoder(Model *model, GError **error) {
    const ModelConfig *config = &model->config;
    const TensorNames *names = &config->family->names;
    const Layout *layout = find_layout(model->checkpoint, names);
    Binder binder = {model->checkpoint, config, layout->body, error};
    g_autofree char *embedding = g_strconcat(layout->body, names->embedding, ".weight", NULL);
    g_autofree char *head = g_strconcat(layout->head, ".weight", NULL);
    model->embedding = find_vocabulary_matrix(binder, embedding, head);
    model->head = find_vocabulary_matrix(binder, head, embedding);
    model->final_norm = find_norm(binder, names->final_norm, config->width);
    for (int layer = 0; layer < config->layers; layer++)
        bind_layer(binder, &model->layers[layer], layer);
}

Model *model_open(const char *folder, const ModelConfig *config, GError **error) {
    g_autoptr(Model) model = g_new0(Model, 1);
    model->config = *config;
    model->layers = g_new0(LayerTensors, config->layers);
    model->checkpoint = checkpoint_open(folder, error);
    if (!model->checkpoint)
        return NULL;
    GError *cause = NULL;
    (config->family->has_encoder ? encoder_decoder_bind : bind_decoder)(model, &cause);
    if (!cause)
        return g_steal_pointer(&model);
    g_propagate_error(error, cause);
    return NULL;
}

void model_close(Model *model) {
    if (!model)
        return;
    checkpoint_close(model->checkpoint);
    for (int layer = 0; layer < model->config.layers; layer++)
        expert_tensors_clear(model->layers[layer].banks);
    g_free(model->layers);
    g_free(model);
}
