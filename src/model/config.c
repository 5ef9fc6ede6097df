#include "model/config.h"

#include <string.h>

#include "hub/names.h"
#include "model/encoder_decoder.h"
#include "model/luna.h"

enum { SIZE_MAX_IN_CONFIG = 1 << 22, CELLS_MAX = 1 << 16 };

static bool read_sizes(ModelConfig *config, Settings settings) {
    config->width = settings_count(settings, "hidden_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    for (int layer = 0; layer < config->layers && !config->mlp_width; layer++)
        if (config_layer_has_mlp(config, layer))
            config->mlp_width = config->routed[layer]
                                    ? config->width
                                    : settings_count(settings, "intermediate_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    config->vocabulary = settings_count(settings, "vocab_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    config->heads = settings_count(settings, "num_attention_heads", REQUIRED, 1, HEADS_MAX);
    bool latent = family_has_latent(config->family);
    config->kv_heads = latent ? 1
                       : config->family->names.fused_by_head
                           ? config->heads
                           : settings_count(settings, "num_key_value_heads", config->heads, 1, config->heads);
    int even_share = config->width / config->heads;
    config->head_size = latent ? latent_read(&config->latent, settings)
                               : settings_count(settings, "head_dim", even_share, 8, HEAD_SIZE_MAX);
    if (*settings.error)
        return false;
    if (config->heads % config->kv_heads)
        return fail_input(settings.error, "%d attention heads cannot share %d KV heads evenly", config->heads,
                          config->kv_heads);
    if (config->cached_count * (config->kv_heads + MAX(config->kv_heads, config->latent.parts)) > CELLS_MAX)
        return fail_input(settings.error, "the cache would have more than %d cells, two for each KV head of each layer",
                          CELLS_MAX);
    if (config->width % 8 || config->mlp_width % 8 || config->head_size % 8)
        return fail_input(settings.error,
                          "hidden_size, intermediate_size and the head size must be multiples of 8, not %d, %d and %d",
                          config->width, config->mlp_width, config->head_size);
    return true;
}

static bool read_activation(ModelConfig *config, Settings settings) {
    static const struct {
        const char *name;
        Activation activation;
    } known[] = {{"silu", ACTIVATION_SILU},
                 {"swish", ACTIVATION_SILU},
                 {"gelu", ACTIVATION_GELU},
                 {"gelu_new", ACTIVATION_GELU_TANH},
                 {"gelu_fast", ACTIVATION_GELU_TANH},
                 {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
                 {"relu", ACTIVATION_RELU}};
    const char *name = json_member_text(settings.object, config->family->activation_key, "");
    for (size_t i = 0; i < G_N_ELEMENTS(known); i++)
        if (g_str_equal(name, known[i].name)) {
            config->activation = known[i].activation;
            return true;
        }
    return fail_input(settings.error, "the activation \"%s\" is not supported", name);
}

static bool read_switch(Settings settings, Switch setting) {
    return settings_switch(settings, setting.key, setting.otherwise);
}

static bool read_delta(ModelConfig *config, Settings settings) {
    DeltaRule *rule = &config->delta;
    rule->key_heads = settings_count(settings, "linear_num_key_heads", REQUIRED, 1, HEADS_MAX);
    rule->value_heads = settings_count(settings, "linear_num_value_heads", REQUIRED, 1, HEADS_MAX);
    rule->key_size = settings_count(settings, "linear_key_head_dim", REQUIRED, 8, DELTA_SIZE_MAX);
    rule->value_size = settings_count(settings, "linear_value_head_dim", REQUIRED, 8, DELTA_SIZE_MAX);
    rule->taps = settings_count(settings, "linear_conv_kernel_dim", REQUIRED, 1, DELTA_TAPS_MAX);
    rule->norm_epsilon = config->norm_epsilon;
    if (*settings.error)
        return false;
    if (rule->value_heads % rule->key_heads)
        return fail_input(settings.error, "%d linear value heads cannot share %d key heads evenly", rule->value_heads,
                          rule->key_heads);
    if (rule->key_size % 8 || rule->value_size % 8)
        return fail_input(settings.error,
                          "linear_key_head_dim and linear_value_head_dim must be multiples of 8, not %d and %d",
                          rule->key_size, rule->value_size);
    return true;
}

// A family's layers have full attention or one other kind.
static bool read_layers(ModelConfig *config, Settings settings) {
    const Family *family = config->family;
    int layers = settings_count(settings, "num_hidden_layers", REQUIRED, 1, LAYERS_MAX);
    bool slides =
        read_switch(settings, family->sliding) && (family->local_theta_key || settings_has(settings, "sliding_window"));
    const char *other = slides ? "sliding_attention" : family_has_delta(family) ? "linear_attention" : NULL;
    int window = slides ? settings_count(settings, "sliding_window", REQUIRED, 1, INT32_MAX) : 0;
    int first_other = slides ? settings_count(settings, "max_window_layers", 0, 0, INT32_MAX) : layers;
    int interval = family->interval_key ? settings_count(settings, family->interval_key, REQUIRED, 1, INT32_MAX) : 0;
    json_t *kinds = other ? json_object_get(settings.object, "layer_types") : NULL;
    for (int layer = 0; layer < layers && !*settings.error; layer++) {
        bool full = interval ? (layer + 1) % interval == 0 : layer < first_other;
        if (json_is_array(kinds)) {
            const char *kind = json_string_value(json_array_get(kinds, layer));
            full = g_strcmp0(kind, "full_attention") == 0;
            if (!kind)
                return fail_input(settings.error, "layer_types names no type for layer %d", layer);
            if (!full && !g_str_equal(kind, other))
                return fail_input(settings.error, "layer_types: layer %d has the unsupported type \"%s\"", layer, kind);
        }
        config_add_layer(config, full || slides, full ? 0 : window);
    }
    return !*settings.error &&
           (config->cached_count || fail_input(settings.error, "no layer has full attention, so there is no KV cache"));
}

static void copy_if_absent(json_t *to, const char *to_key, json_t *from, const char *from_key) {
    if (from_key && !json_object_get(to, to_key))
        json_object_set(to, to_key, json_object_get(from, from_key));
}

// Older files have rope_scaling beside separate keys; newer ones have all in rope_parameters, and there by the type of
// layer if the types differ. rope_scaling is for the global RoPE alone.
static void read_rotary(ModelConfig *config, Settings settings, bool local, json_t *override) {
    Rotary *rotary = local ? &config->local_rotary : &config->rotary;
    const Family *family = config->family;
    json_t *file = settings.object, *newer = json_object_get(file, "rope_parameters");
    json_t *scaling = local ? NULL : json_object_get(file, "rope_scaling");
    g_autoptr(json_t) parameters = json_object();
    if (family->local_theta_key)
        json_object_update(parameters, json_object_get(newer, local ? "sliding_attention" : "full_attention"));
    else if (!json_object_size(scaling))
        json_object_update(parameters, newer);
    json_object_update(parameters, scaling);
    json_object_update(parameters, override);
    copy_if_absent(parameters, "rope_theta", file, local ? family->local_theta_key : family->theta_key);
    copy_if_absent(parameters, "partial_rotary_factor", file, family->rotary_share_key);
    if (!family->rotary_share_key)
        json_object_del(parameters, "partial_rotary_factor");
    int length = settings_count(settings, "max_position_embeddings", REQUIRED, 1, INT32_MAX);
    rotary_read(rotary, (Settings){parameters, settings.error}, config->head_size, length);
    if (config_has_latent(config))
        config->attention_scale *= rotary_use_deepseek_scales(rotary, (Settings){parameters, settings.error});
    if (family->length_includes_scaling && !override)
        rotary->longest = length;
}

static json_t *parse_rope_scaling(const char *text, GError **error) {
    if (g_str_equal(text, "none"))
        return json_pack("{ss}", "rope_type", "default");
    const char *colon = strchr(text, ':');
    char *end = NULL;
    double factor = colon ? g_ascii_strtod(colon + 1, &end) : 0;
    if (colon && factor >= 1 && isfinite(factor) && !*end &&
        (g_str_has_prefix(text, "linear:") || g_str_has_prefix(text, "yarn:")))
        return json_pack("{ss%sf}", "rope_type", text, (size_t)(colon - text), "factor", factor);
    error_set(error, EXIT_BAD_INPUT, "--rope-scaling is \"%s\", but must be none, linear:F or yarn:F with F from 1 up",
              text);
    return NULL;
}

static bool check_supported(const Family *family, Settings settings) {
    g_autoptr(json_t) supported = family->supported ? json_loads(family->supported, 0, NULL) : NULL;
    const char *key;
    json_t *values;
    json_object_foreach(supported, key, values)
        settings_require_one_of(settings, key, values);
    return !*settings.error;
}

// kvcal's residual is the model's divided by the multiplier of the branches, which then need none. With its epsilon
// scaled too, a norm gives the same for both.
static void read_multipliers(ModelConfig *config, Settings settings) {
    double of_branches = settings_number(settings, "residual_multiplier", 1);
    config->embedding_scale = (float)(settings_number(settings, "embedding_multiplier", 1) / of_branches);
    config->norm_epsilon = (float)(config->norm_epsilon / (of_branches * of_branches));
    config->attention_scale = (float)settings_number(settings, "attention_multiplier", 1);
    config->logit_scale = (float)(1 / settings_number(settings, "logits_scaling", 1));
}

// One or a list. Published files also have null, and ids outside their vocabulary.
static void add_end_tokens(ModelConfig *config, json_t *value) {
    for (size_t i = 0; i < MAX(json_array_size(value), 1) && config->end_count < END_TOKENS_MAX; i++) {
        json_t *each = json_is_array(value) ? json_array_get(value, i) : value;
        json_int_t id = json_integer_value(each);
        if (json_is_integer(each) && id >= 0 && id < config->vocabulary && !config_ends_text(config, (int32_t)id))
            config->end_tokens[config->end_count++] = (int32_t)id;
    }
}

static bool read_encoder_decoder(ModelConfig *config, Settings settings, json_t *rope_override) {
    return check_supported(config->family, settings) &&
           (!rope_override || fail_input(settings.error, "the model has no RoPE for --rope-scaling to change")) &&
           encoder_decoder_read(config, settings) && read_sizes(config, settings) &&
           read_activation(config, settings) &&
           fp8_read_config(&config->fp8_block, json_object_get(settings.object, "quantization_config"), settings.error);
}

static bool read_usual_keys(ModelConfig *config, Settings settings, json_t *rope_override) {
    const Family *family = config->family;
    json_object_update_missing_new(settings.object, json_loads(family->defaults, 0, NULL));
    config->norm_epsilon = settings_number(settings, family->epsilon_key, REQUIRED);
    if (family->has_encoder)
        return read_encoder_decoder(config, settings, rope_override);
    if (!check_supported(family, settings) || !read_layers(config, settings) ||
        !experts_read(config->banks, config->routed, config->layers, family, settings) ||
        !read_sizes(config, settings) || !read_activation(config, settings) ||
        (family_has_delta(family) && !read_delta(config, settings)) ||
        !fp8_read_config(&config->fp8_block, json_object_get(settings.object, "quantization_config"), settings.error))
        return false;
    config->attention_scale =
        1 / sqrtf(family->score_scale_key ? settings_number(settings, family->score_scale_key, REQUIRED)
                                          : config_query_size(config));
    config->embedding_scale = family->scaled_embedding ? sqrtf((float)config->width) : 1;
    config->logit_scale = 1;
    if (family->multipliers)
        read_multipliers(config, settings);
    if (family->clip_key && settings_has(settings, family->clip_key))
        config->clip = (float)settings_number(settings, family->clip_key, REQUIRED);
    config->qkv_bias = read_switch(settings, family->qkv_bias);
    config->out_bias = read_switch(settings, family->out_bias);
    config->mlp_bias = read_switch(settings, family->mlp_bias);
    config->parallel_residual = read_switch(settings, family->parallel_residual);
    config->tied_head |= settings_switch(settings, "tie_word_embeddings", false);
    double start = json_member_number(settings.object, "bos_token_id");
    config->start_token = start >= 0 && start < config->vocabulary ? (int32_t)start : -1;
    add_end_tokens(config, json_object_get(settings.object, "eos_token_id"));
    read_rotary(config, settings, false, rope_override);
    if (family->local_theta_key)
        read_rotary(config, settings, true, NULL);
    return !*settings.error;
}

static bool read_language_model(ModelConfig *config, Settings settings, json_t *rope_override) {
    g_autoptr(json_t) renamed = settings_rename(settings, config->family->renamed);
    if (read_usual_keys(config, settings, rope_override))
        return true;
    settings_name_as_in_file(settings, renamed);
    return false;
}

static bool read_settings(ModelConfig *config, Settings settings, json_t *rope_override) {
    if (!settings_has(settings, "model_type"))
        return fail_input(settings.error, "model_type is missing");
    const char *type = json_member_text(settings.object, "model_type", "");
    *config = (ModelConfig){.family = family_find(type, settings.error)};
    if (!config->family)
        return false;
    config->step = json_member_number(settings.object, "step");
    config->tokens_seen = json_member_number(settings.object, "tokens_seen");
    if (g_str_equal(type, config->family->model_type))
        return read_language_model(config, settings, rope_override);
    json_t *text = json_object_get(settings.object, "text_config");
    if (!json_is_object(text))
        return fail_input(settings.error, "text_config is missing, which a %s model needs", type);
    config->tied_head = settings_switch(settings, "tie_word_embeddings", false);
    if (settings_has(settings, "quantization_config"))
        json_object_set(text, "quantization_config", json_object_get(settings.object, "quantization_config"));
    return read_language_model(config, (Settings){text, settings.error}, rope_override);
}

bool config_from_json(ModelConfig *config, json_t *settings, GError **error) {
    return read_settings(config, (Settings){settings, error}, NULL);
}

char *config_path(const char *folder) {
    return hub_is_lone_checkpoint(folder) ? g_strdup(folder) : g_build_filename(folder, "config.json", NULL);
}

bool config_read(ModelConfig *config, const char *path, const char *rope_scaling, GError **error) {
    g_autoptr(json_t) rope_override = rope_scaling ? parse_rope_scaling(rope_scaling, error) : NULL;
    g_autoptr(json_t) file = rope_scaling && !rope_override ? NULL
                             : hub_is_lone_checkpoint(path) ? luna_settings_read(path, error)
                                                            : json_file_read(path, error);
    g_autoptr(GError) cause = NULL;
    return file && (read_settings(config, (Settings){file, &cause}, rope_override) ||
                    fail_input(error, "%s: %s", path, cause->message));
}

bool config_add_end_tokens(ModelConfig *config, const char *folder, GError **error) {
    g_autofree char *path = g_build_filename(folder, HUB_GENERATION_SETTINGS, NULL);
    g_autoptr(json_t) settings = g_file_test(path, G_FILE_TEST_EXISTS) ? json_file_read(path, error) : json_object();
    add_end_tokens(config, json_object_get(settings, "eos_token_id"));
    return settings != NULL;
}

bool config_check_tokens(const ModelConfig *config, const int32_t *tokens, int64_t count, GError **error) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= config->vocabulary)
            return fail_input(error,
                              "token id %d is outside the model's vocabulary of %d; is the tokenizer the model's?",
                              tokens[i], config->vocabulary);
    return true;
}
