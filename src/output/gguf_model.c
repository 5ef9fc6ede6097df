#include "output/gguf_model.h"

#include "output/gguf.h"
#include "output/gguf_tokenizer.h"

enum { QUANTIZATION_VERSION = 2 };

static bool is_architecture(const ModelConfig *config, const char *name) {
    return g_str_equal(config->family->gguf.architecture, name);
}

// llama.cpp reads none of these settings from a file.
static bool check_runs_alike(const ModelConfig *config, GError **error) {
    const char *architecture = config->family->gguf.architecture;
    if (!architecture)
        return fail_input(error, "kvcal exports luna, gpt_neox, llama, mistral, qwen2 and qwen3, but not %s",
                          config->family->model_type);
    bool neox = is_architecture(config, "gptneox"), llama = is_architecture(config, "llama");
    bool gelu = config->activation == ACTIVATION_GELU || config->activation == ACTIVATION_GELU_TANH;
    const char *lack = NULL;
    if (neox ? !gelu : config->activation != ACTIVATION_SILU)
        lack = "this activation";
    else if (!llama && config->out_bias != neox)
        lack = neox ? "attention without biases" : "a bias on attention's output";
    else if ((neox || is_architecture(config, "qwen2")) && config->heads * config->head_size != config->width)
        lack = "heads that do not add up to the width";
    else if (config->rotary.scaling == ROTARY_LLAMA3 && !llama)
        lack = "llama3's RoPE scaling";
    else if (config->rotary.has_own_ramp)
        lack = "YaRN with its own beta_fast, beta_slow or truncate";
    return !lack || fail_input(error, "llama.cpp's %s does not have %s", architecture, lack);
}

// llama.cpp has no sliding window for these architectures, so it runs them rightly only up to that.
static int64_t context_length(const ModelConfig *config) {
    int64_t length = config->rotary.longest;
    for (int layer = 0; layer < config->layers; layer++)
        length = config->windows[layer] ? MIN(length, config->windows[layer]) : length;
    return length;
}

static json_t *shape_keys(const ModelConfig *config) {
    const Rotary *rotary = &config->rotary;
    json_t *keys = json_pack(
        "{sI si si si si si si si si sf si sf}", "context_length", (json_int_t)context_length(config), "vocab_size",
        config->vocabulary, "embedding_length", config->width, "block_count", config->layers, "feed_forward_length",
        config->mlp_width, "attention.head_count", config->heads, "attention.head_count_kv", config->kv_heads,
        "attention.key_length", config->head_size, "attention.value_length", config->head_size,
        config->family->centred_norms ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
        config->norm_epsilon, "rope.dimension_count", rotary->size, "rope.freq_base", rotary->theta);
    if (is_architecture(config, "gptneox"))
        json_object_set_new(keys, "use_parallel_residual", json_boolean(config->parallel_residual));
    if (rotary->scaling == ROTARY_LINEAR || rotary->scaling == ROTARY_YARN)
        json_object_update_new(keys, json_pack("{ss sf}", "rope.scaling.type",
                                               rotary->scaling == ROTARY_YARN ? "yarn" : "linear",
                                               "rope.scaling.factor", rotary->factor));
    // llama.cpp multiplies by YaRN's usual amplitude itself.
    if (rotary->scaling == ROTARY_YARN)
        json_object_update_new(keys, json_pack("{si sf}", "rope.scaling.original_context_length",
                                               rotary->original_length, "rope.scaling.attn_factor",
                                               rotary->amplitude / (float)rotary_yarn_amplitude(rotary->factor, 1)));
    return keys;
}

json_t *gguf_model_keys(const ModelConfig *config, const Tokenizer *tokenizer, const char *name, GError **error) {
    if (!check_runs_alike(config, error))
        return NULL;
    const char *architecture = config->family->gguf.architecture, *key;
    g_autoptr(json_t) shape = shape_keys(config);
    g_autoptr(json_t) keys = json_pack("{ss ss ss si}", "general.architecture", architecture, "general.type", "model",
                                       "general.name", name, "general.quantization_version", QUANTIZATION_VERSION);
    json_t *value;
    json_object_foreach(shape, key, value) {
        g_autofree char *full = g_strconcat(architecture, ".", key, NULL);
        json_object_set(keys, full, value);
    }
    return gguf_tokenizer_add(keys, tokenizer, config, error) ? g_steal_pointer(&keys) : NULL;
}

typedef struct {
    json_t *keys;
    GArray *tensors;
    char prefix[16];
    float slowdowns[HEAD_SIZE_MAX / 2];
} Content;

static void content_clear(Content *content) {
    json_decref(content->keys);
    g_array_unref(content->tensors);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Content, content_clear)

static void add_tensor(Content *content, const char *name, const char *suffix, GgufTensor tensor) {
    g_snprintf(tensor.name, sizeof tensor.name, "%s%s.%s", content->prefix, name, suffix);
    if (tensor.module.weights.rows)
        g_array_append_val(content->tensors, tensor);
}

static void add_norm(Content *content, const char *name, NormTensors norm) {
    add_tensor(content, name, "weight", (GgufTensor){.module.weights = norm.weight, .is_vector = true});
    add_tensor(content, name, "bias", (GgufTensor){.module.weights = norm.bias, .is_vector = true});
}

static void add_module(Content *content, const char *name, const Module *module, int head_size) {
    Module bias = {.weights = module->bias, .roles = module->roles, .role_rows = module->role_rows};
    add_tensor(content, name, "weight", (GgufTensor){.module = *module, .head_size = head_size});
    add_tensor(content, name, "bias", (GgufTensor){.module = bias, .is_vector = true, .head_size = head_size});
}

static void add_layer(Content *content, const LayerTensors *layer, const ModelConfig *config) {
    const BranchTensors *mixer = &layer->branches[BRANCH_MIXER], *mlp = &layer->branches[BRANCH_MLP];
    // llama.cpp's llama turns neighbouring values together, and the others turn as transformers does.
    int interleaved = is_architecture(config, "llama") ? config->head_size : 0;
    add_norm(content, "attn_norm", mixer->norm);
    add_module(content, mixer->in.count == 1 ? "attn_qkv" : "attn_q", &mixer->in.modules[0], interleaved);
    add_module(content, "attn_k", &mixer->in.modules[1], interleaved);
    add_module(content, "attn_v", &mixer->in.modules[2], 0);
    add_norm(content, "attn_q_norm", layer->query_norm);
    add_norm(content, "attn_k_norm", layer->key_norm);
    add_module(content, "attn_output", mixer->out.modules, 0);
    add_norm(content, "ffn_norm", mlp->norm);
    if (mlp->in.count > 1)
        add_module(content, "ffn_gate", mlp->in.modules, 0);
    add_module(content, "ffn_up", &mlp->in.modules[mlp->in.count - 1], 0);
    add_module(content, "ffn_down", mlp->out.modules, 0);
}

static void content_fill(Content *content, const RoundedModel *rounded, json_t *keys) {
    const Model *model = &rounded->model;
    const Rotary *rotary = &model->config.rotary;
    *content = (Content){.keys = json_copy(keys), .tensors = g_array_new(FALSE, FALSE, sizeof(GgufTensor))};
    json_object_set_new(content->keys, "general.file_type", json_integer(rounded->format->gguf_file_type));
    if (rotary->scaling == ROTARY_LLAMA3) {
        for (int i = 0; i < rotary->size / 2; i++)
            content->slowdowns[i] = rotary_unscaled_frequency(rotary, i) / rotary->frequencies[i];
        add_norm(content, "rope_freqs",
                 (NormTensors){.weight = matrix_dense(content->slowdowns, TYPE_F32, 1, rotary->size / 2)});
    }
    add_module(content, "token_embd", &rounded->embedding, 0);
    add_norm(content, "output_norm", model->final_norm);
    add_module(content, "output", &rounded->head, 0);
    for (int layer = 0; layer < model->config.layers; layer++) {
        g_snprintf(content->prefix, sizeof content->prefix, "blk.%d.", layer);
        add_layer(content, &model->layers[layer], &model->config);
    }
}

int64_t gguf_model_size(const RoundedModel *rounded, json_t *keys) {
    g_auto(Content) content;
    content_fill(&content, rounded, keys);
    return gguf_size(content.keys, content.tensors);
}

bool gguf_model_write(const char *path, const RoundedModel *rounded, json_t *keys, GError **error) {
    g_auto(Content) content;
    content_fill(&content, rounded, keys);
    return gguf_write(path, content.keys, content.tensors, error);
}
