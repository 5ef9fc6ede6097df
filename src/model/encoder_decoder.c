#include "model/encoder_decoder.h"

#include <string.h>

enum { COUNT_MAX = 1 << 22 };

static const char *const half_names[HALF_COUNT] = {"encoder", "decoder"};

// As in transformers, a count of 0 sparse layers still makes layer 1 one.
static void read_sparse_layers(ModelConfig *config, Settings settings, Half half) {
    g_autofree char *count_key = g_strdup_printf("num_sparse_%s_layers", half_names[half]);
    g_autofree char *step_key = g_strdup_printf("%s_sparse_step", half_names[half]);
    int layers = config->halves.layers[half], count = settings_count(settings, count_key, 3, 0, LAYERS_MAX);
    int even_step = layers / MAX(count, 1), step = settings_count(settings, step_key, even_step, 0, LAYERS_MAX);
    for (int layer = 0; layer < layers; layer++)
        config->routed[config_first_layer(config, half) + layer] = step == 1 || (step && layer % step == 1);
}

static bool read_switch_layers(ModelConfig *config, Settings settings) {
    json_object_update_missing_new(settings.object, json_pack("{ss}", config->family->activation_key, "relu"));
    for (Half half = 0; half < HALF_COUNT; half++)
        read_sparse_layers(config, settings, half);
    int width = settings_count(settings, "intermediate_size", REQUIRED, 8, COUNT_MAX);
    int experts = settings_count(settings, "num_experts", 8, 1, EXPERTS_MAX);
    config->banks[BANK_ROUTED] = (BankShape){{.experts = experts, .chosen = 1, .scale = 1}, width, false};
    config->halves.capacity = settings_count(settings, "expert_capacity", 64, 1, INT32_MAX);
    config->halves.router_bias = settings_switch(settings, "router_bias", false);
    return !*settings.error && (width % 8 == 0 || fail_input(settings.error, "d_ff must be a multiple of 8"));
}

static void read_t5_mlp(ModelConfig *config, Settings settings) {
    const char *kind = json_member_text(settings.object, "feed_forward_proj", "relu");
    config->halves.gated = g_str_has_prefix(kind, "gated-");
    const char *activation =
        g_str_equal(kind, "gated-gelu") ? "gelu_new" : kind + config->halves.gated * strlen("gated-");
    json_object_update_missing_new(settings.object, json_pack("{ss}", config->family->activation_key, activation));
}

bool encoder_decoder_read(ModelConfig *config, Settings settings) {
    Halves *halves = &config->halves;
    halves->layers[ENCODER] = settings_count(settings, "num_layers", REQUIRED, 1, LAYERS_MAX / 2);
    halves->layers[DECODER] =
        settings_count(settings, "num_decoder_layers", halves->layers[ENCODER], 1, LAYERS_MAX / 2);
    halves->buckets = settings_count(settings, "relative_attention_num_buckets", 32, 4, COUNT_MAX);
    halves->farthest =
        settings_count(settings, "relative_attention_max_distance", 128, halves->buckets / 2 + 1, INT32_MAX);
    int last_token = settings_count(settings, "vocab_size", REQUIRED, 8, COUNT_MAX) - 1;
    halves->start_token = settings_count(settings, "decoder_start_token_id", 0, 0, last_token);
    config->rotary.longest = settings_count(settings, "n_positions", 512, 1, INT32_MAX);
    config->tied_head = settings_switch(settings, "tie_word_embeddings", true);
    config->attention_scale = config->embedding_scale = config->logit_scale = 1;
    if (settings_switch(settings, "scale_decoder_outputs", config->tied_head))
        config->logit_scale = 1 / sqrtf(settings_count(settings, "hidden_size", REQUIRED, 8, COUNT_MAX));
    if (*settings.error)
        return false;
    while (config->layers < halves->layers[ENCODER] + halves->layers[DECODER])
        config_add_layer(config, true, 0);
    if (family_has_experts(config->family))
        return read_switch_layers(config, settings);
    read_t5_mlp(config, settings);
    return true;
}

static NormTensors find_norm(Binder binder, const char *name) {
    return (NormTensors){.weight = binder_find(binder, name, ".weight", checkpoint_shape(0, binder.config->width))};
}

// Keys and values go to `of_keys`.
static void bind_attention(Binder binder, BranchTensors *branch, Product *of_keys, const char *sublayer,
                           const char *kind) {
    int width = binder.config->width, inner = binder.config->heads * binder.config->head_size;
    g_autofree char *outer = g_strconcat(binder.prefix, sublayer, NULL), *prefix = g_strconcat(outer, kind, NULL);
    binder.prefix = outer;
    branch->norm = find_norm(binder, "layer_norm");
    binder.prefix = prefix;
    binder_add_module(binder, &branch->in, "q", inner, width, false);
    binder_add_module(binder, of_keys, "k", inner, width, false);
    binder_add_module(binder, of_keys, "v", inner, width, false);
    binder_add_module(binder, &branch->out, "o", width, inner, false);
}

static void bind_mlp(Binder binder, Product *in, Product *out, const char *name, int hidden) {
    const ModelConfig *config = binder.config;
    g_autofree char *prefix = g_strconcat(binder.prefix, name, ".", NULL);
    binder.prefix = prefix;
    binder_add_module(binder, in, config->halves.gated ? "wi_0" : "wi", hidden, config->width, false);
    binder_add_module(binder, in, config->halves.gated ? "wi_1" : NULL, hidden, config->width, false);
    binder_add_module(binder, out, "wo", config->width, hidden, false);
    out->modules[0].is_never_rounded = !family_has_experts(config->family); // transformers keeps T5's in f32
}

static void bind_experts(Binder binder, BankTensors *bank) {
    const ModelConfig *config = binder.config;
    BankShape shape = config->banks[BANK_ROUTED];
    int count = shape.rule.experts;
    *bank = (BankTensors){.count = count, .in = g_new0(Product, count), .out = g_new0(Product, count)};
    binder_add_module(binder, &bank->router, "mlp.router.classifier", count, config->width, config->halves.router_bias);
    for (int expert = 0; expert < count; expert++) {
        g_autofree char *name = g_strdup_printf("mlp.experts.expert_%d", expert);
        bind_mlp(binder, &bank->in[expert], &bank->out[expert], name, shape.width);
    }
}

static void bind_layer(Binder binder, Model *model, Half half, int number) {
    const ModelConfig *config = binder.config;
    int index = config_first_layer(config, half) + number;
    LayerTensors *layer = &model->layers[index];
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER];
    BranchTensors *last = &layer->branches[config->routed[index] ? BRANCH_EXPERTS : BRANCH_MLP];
    g_autofree char *prefix = g_strdup_printf("%sblock.%d.layer.", binder.prefix, number);
    g_autofree char *last_prefix = g_strconcat(prefix, half == ENCODER ? "1." : "2.", NULL);
    binder.prefix = prefix;
    bind_attention(binder, mixer, &mixer->in, "0.", "SelfAttention.");
    if (half == DECODER)
        bind_attention(binder, &layer->cross, &layer->cross_keys, "1.", "EncDecAttention.");
    binder.prefix = last_prefix;
    last->norm = find_norm(binder, "layer_norm");
    if (config->routed[index])
        bind_experts(binder, &layer->banks[BANK_ROUTED]);
    else
        bind_mlp(binder, &last->in, &last->out, family_has_experts(config->family) ? "mlp" : "DenseReluDense",
                 config->mlp_width);
}

// A checkpoint may leave out tied matrices.
static Matrix find_vocabulary_matrix(Binder binder, const char *own, bool is_tied) {
    const char *const names[] = {own, "shared.weight", "encoder.embed_tokens.weight", "lm_head.weight"};
    size_t i = 0;
    while (is_tied && i < G_N_ELEMENTS(names) && !checkpoint_has(binder.checkpoint, names[i]))
        i++;
    return binder_find(binder, i < G_N_ELEMENTS(names) ? names[i] : own, "",
                       checkpoint_shape(binder.config->vocabulary, binder.config->width));
}

void encoder_decoder_bind(Model *model, GError **error) {
    const ModelConfig *config = &model->config;
    Binder binder = {model->checkpoint, config, "", error};
    model->embedding = find_vocabulary_matrix(binder, "shared.weight", config->tied_head);
    model->head = find_vocabulary_matrix(binder, "lm_head.weight", config->tied_head);
    for (Half half = 0; half < HALF_COUNT; half++) {
        g_autofree char *prefix = g_strconcat(half_names[half], ".", NULL);
        binder.prefix = prefix;
        for (int number = 0; number < config->halves.layers[half]; number++)
            bind_layer(binder, model, half, number);
        *(half == ENCODER ? &model->encoder_norm : &model->final_norm) = find_norm(binder, "final_layer_norm");
        model->position_biases[half] = binder_find(binder, "block.0.layer.0.SelfAttention.relative_attention_bias",
                                                   ".weight", checkpoint_shape(config->halves.buckets, config->heads));
    }
}

// Half of the buckets hold one distance each, and the others grow geometrically. In f32, as the models were trained.
static int bucket_of(int64_t distance, int buckets, int farthest) {
    int exact = buckets / 2;
    if (distance < exact)
        return (int)distance;
    float share = logf((float)distance / (float)exact) / (float)log((double)farthest / exact);
    return exact + (int)fminf(share * (float)(buckets - exact), (float)(buckets - exact - 1));
}

void encoder_decoder_fill_bias(Matrix table, const Model *model, Half half) {
    const Halves *halves = &model->config.halves;
    int each_side = half == ENCODER ? halves->buckets / 2 : halves->buckets;
    for (int64_t col = 0; col < table.cols; col++) {
        int64_t ahead = col - table.cols / 2;
        int bucket = ahead > 0 && half == ENCODER ? each_side + bucket_of(ahead, each_side, halves->farthest)
                                                  : bucket_of(MAX(-ahead, 0), each_side, halves->farthest);
        for (int64_t head = 0; head < table.rows; head++)
            matrix_set(table, head, col, matrix_get(model->position_biases[half], bucket, head));
    }
}
