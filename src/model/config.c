#include "model/config.h"

#include <string.h>

enum { SIZE_MAX_IN_CONFIG = 1 << 22 };

static bool read_sizes(ModelConfig *config, Settings settings) {
    config->layers = settings_count(settings, "num_hidden_layers", REQUIRED, 1, LAYERS_MAX);
    config->width = settings_count(settings, "hidden_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    config->mlp_width = settings_count(settings, "intermediate_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    config->vocabulary = settings_count(settings, "vocab_size", REQUIRED, 8, SIZE_MAX_IN_CONFIG);
    config->heads = settings_count(settings, "num_attention_heads", REQUIRED, 1, HEADS_MAX);
    config->kv_heads = config->family->names->fused_by_head
                           ? config->heads
                           : settings_count(settings, "num_key_value_heads", config->heads, 1, config->heads);
    int even_share = config->width / config->heads;
    config->head_size = settings_count(settings, "head_dim", even_share, 8, HEAD_SIZE_MAX);
    if (*settings.error)
        return false;
    if (config->heads % config->kv_heads)
        return fail_input(settings.error, "%d attention heads cannot share %d KV heads evenly", config->heads,
                          config->kv_heads);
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
    } known[] = {{"silu", ACTIVATION_SILU},           {"swish", ACTIVATION_SILU},
                 {"gelu", ACTIVATION_GELU},           {"gelu_new", ACTIVATION_GELU_TANH},
                 {"gelu_fast", ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH}};
    const char *name = json_member_text(settings.object, "hidden_act", "");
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

static bool read_windows(ModelConfig *config, Settings settings) {
    if (!read_switch(settings, config->family->sliding) || !settings_has(settings, "sliding_window"))
        return !*settings.error;
    int window = settings_count(settings, "sliding_window", REQUIRED, 1, INT32_MAX);
    int first_sliding = settings_count(settings, "max_window_layers", 0, 0, INT32_MAX);
    json_t *kinds = json_object_get(settings.object, "layer_types");
    for (int layer = 0; layer < config->layers && !*settings.error; layer++) {
        const char *kind = json_is_array(kinds)     ? json_string_value(json_array_get(kinds, layer))
                           : layer >= first_sliding ? "sliding_attention"
                                                    : "full_attention";
        if (g_strcmp0(kind, "sliding_attention") == 0)
            config->windows[layer] = window;
        else if (g_strcmp0(kind, "full_attention") != 0)
            return fail_input(settings.error, "layer_types: layer %d has the unsupported type \"%s\"", layer,
                              kind ? kind : "");
    }
    return !*settings.error;
}

static void copy_if_absent(json_t *to, const char *to_key, json_t *from, const char *from_key) {
    if (from_key && !json_object_get(to, to_key))
        json_object_set(to, to_key, json_object_get(from, from_key));
}

// Older files have rope_scaling beside separate keys; newer ones have all in rope_parameters.
static json_t *gather_rope_parameters(const Family *family, json_t *file) {
    json_t *scaling = json_object_get(file, "rope_scaling"), *parameters = json_object();
    json_object_update(parameters, json_object_size(scaling) ? scaling : json_object_get(file, "rope_parameters"));
    copy_if_absent(parameters, "rope_theta", file, family->theta_key);
    copy_if_absent(parameters, "partial_rotary_factor", file, family->rotary_share_key);
    if (!family->rotary_share_key)
        json_object_del(parameters, "partial_rotary_factor");
    return parameters;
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

static bool read_settings(ModelConfig *config, Settings settings, json_t *rope_override) {
    if (!settings_has(settings, "model_type"))
        return fail_input(settings.error, "model_type is missing");
    const Family *family = family_find(json_member_text(settings.object, "model_type", ""), settings.error);
    if (!family)
        return false;
    if (settings_has(settings, "quantization_config"))
        return fail_input(
            settings.error, "the weights are quantized (%s); use the model's bf16, fp16 or fp32 checkpoint",
            json_member_text(json_object_get(settings.object, "quantization_config"), "quant_method", "unnamed"));
    json_object_update_missing_new(settings.object, json_loads(family->defaults, 0, NULL));
    *config = (ModelConfig){.family = family};
    if (!read_sizes(config, settings) || !read_activation(config, settings) || !read_windows(config, settings))
        return false;
    for (int layers = config->layers, layer = config->layers = 0; layer < layers; layer++)
        config_add_layer(config, true, config->windows[layer]);
    config->norm_epsilon = settings_number(settings, family->epsilon_key, REQUIRED);
    config->qkv_bias = read_switch(settings, family->qkv_bias);
    config->out_bias = read_switch(settings, family->out_bias);
    config->mlp_bias = read_switch(settings, family->mlp_bias);
    config->parallel_residual = read_switch(settings, family->parallel_residual);
    config->tied_head = settings_switch(settings, "tie_word_embeddings", false);

    g_autoptr(json_t) rope = gather_rope_parameters(family, settings.object);
    json_object_update(rope, rope_override);
    rotary_read(&config->rotary, (Settings){rope, settings.error}, config->head_size,
                settings_count(settings, "max_position_embeddings", REQUIRED, 1, INT32_MAX));
    return !*settings.error;
}

bool config_read(ModelConfig *config, const char *path, const char *rope_scaling, GError **error) {
    g_autoptr(json_t) rope_override = rope_scaling ? parse_rope_scaling(rope_scaling, error) : NULL;
    g_autoptr(json_t) file = rope_scaling && !rope_override ? NULL : json_file_read(path, error);
    g_autoptr(GError) cause = NULL;
    return file && (read_settings(config, (Settings){file, &cause}, rope_override) ||
                    fail_input(error, "%s: %s", path, cause->message));
}
