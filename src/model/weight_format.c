#include "model/weight_format.h"

#include "base/words.h"

const WeightFormat weight_formats[] = {
    {"F32", WEIGHT_F32, false, 0},        {"F16", WEIGHT_F16, false, 1},
    {"BF16", WEIGHT_BF16, false, 32},     {"Q8_0", WEIGHT_Q8_0, false, 7},
    {"Q6_K", WEIGHT_Q6_K, false, 18},     {"Q5_K_M", WEIGHT_Q5_K, true, 17},
    {"Q4_K_M", WEIGHT_Q4_K, true, 15},    {"Q4_0", WEIGHT_Q4_0, false, 2},
    {"int4_g32", WEIGHT_INT4, false, -1}, {0},
};

static const WeightFormat *find_format(const char *name, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    Guess guess = guess_new(name);
    for (const WeightFormat *format = weight_formats; format->name; format++) {
        if (g_ascii_strcasecmp(name, format->name) == 0)
            return format;
        guess_consider(&guess, format->name);
        g_string_append_printf(known, "%s%s", known->len ? ", " : "", format->name);
    }
    g_autofree char *hint = guess_hint(&guess);
    error_set(error, EXIT_BAD_INPUT, "--formats has \"%s\"%s, but the formats of weights are %s", name, hint,
              known->str);
    return NULL;
}

GPtrArray *weight_formats_parse(const char *names, GError **error) {
    g_autoptr(GPtrArray) formats = g_ptr_array_new();
    g_ptr_array_add(formats, (void *)weight_formats);
    g_auto(GStrv) words = g_strsplit(names, ",", -1);
    for (char **word = words; *word; word++) {
        const WeightFormat *format = find_format(g_strstrip(*word), error);
        if (!format)
            return NULL;
        if (!g_ptr_array_find(formats, format, NULL))
            g_ptr_array_add(formats, (void *)format);
    }
    return g_steal_pointer(&formats);
}

// The first and the last eighth, and every third between them.
static bool is_favoured(int layer, int layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

// As llama.cpp tells that size of Llama or Qwen2.
static bool is_70b(const ModelConfig *config) {
    const char *architecture = config->family->gguf.architecture;
    return config->layers == 80 && (g_strcmp0(architecture, "qwen2") == 0 ||
                                    (g_strcmp0(architecture, "llama") == 0 && config->kv_heads < config->heads));
}

static WeightType wanted_type(const WeightFormat *format, const ModelConfig *config, MatrixRole role, int layer) {
    WeightType usual = format->type;
    bool eight_experts = config->banks[BANK_ROUTED].rule.experts == 8;
    if (role == ROLE_HEAD)
        return usual == WEIGHT_Q8_0 ? usual : WEIGHT_Q6_K;
    if ((role == ROLE_KEY || role == ROLE_VALUE) && eight_experts)
        return WEIGHT_Q8_0;
    if ((role == ROLE_VALUE || role == ROLE_DOWN) && format->favours_some && is_favoured(layer, config->layers))
        return WEIGHT_Q6_K;
    bool is_raised = (role == ROLE_VALUE && is_70b(config)) || (role == ROLE_ATTENTION_OUT && eight_experts);
    return is_raised && usual == WEIGHT_Q4_K ? WEIGHT_Q5_K : usual;
}

WeightType weight_format_choose(const WeightFormat *format, const ModelConfig *config, MatrixRole role, int layer,
                                int64_t inputs) {
    if (role == ROLE_ROUTER)
        return WEIGHT_F32;
    if (format->gguf_file_type < 0 || weight_types[format->type].block_values == 1)
        return format->type;
    // A row must be whole blocks.
    WeightType type = wanted_type(format, config, role, layer);
    if (inputs % weight_types[type].block_values)
        type = type == WEIGHT_Q4_K ? WEIGHT_Q5_0 : type == WEIGHT_Q5_K ? WEIGHT_Q5_1 : WEIGHT_Q8_0;
    return inputs % weight_types[type].block_values ? WEIGHT_F16 : type;
}
