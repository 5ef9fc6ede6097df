// A model's config.json, in one form for all families. It owns no memory.
#pragma once

#include "kernels/math/activation.h"
#include "kernels/math/delta.h"
#include "model/experts.h"
#include "model/latent.h"
#include "model/product.h"
#include "model/rotary.h"

enum { LAYERS_MAX = 1024, HEADS_MAX = 4096, END_TOKENS_MAX = 16 };

typedef enum { ENCODER, DECODER, HALF_COUNT } Half;

// All zero unless the model is an encoder-decoder.
typedef struct {
    int layers[HALF_COUNT];
    int buckets, farthest; // of the relative position bias: all distances from the farthest on share a bucket
    int start_token;       // the decoder's first input
    int capacity;          // the tokens of a sequence that one expert takes
    bool gated, router_bias;
} Halves;

typedef struct {
    const Family *family;
    int layers, width, vocabulary;
    int mlp_width; // 0 if no layer has a dense MLP
    int heads, kv_heads, head_size;
    LatentShape latent;
    int windows[LAYERS_MAX]; // each layer's sliding window, or 0
    // The layers that cache keys and values: their count, their numbers, and each layer's place among them or -1.
    int cached_count, cached_layers[LAYERS_MAX], cached_places[LAYERS_MAX];
    DeltaRule delta;         // the shape of the other layers, without weights
    bool routed[LAYERS_MAX]; // whether each layer has experts
    BankShape banks[BANK_COUNT];
    Halves halves;
    float norm_epsilon, attention_scale, embedding_scale, logit_scale;
    float clip; // the limit of queries, keys and values, or 0
    Activation activation;
    bool qkv_bias, out_bias, mlp_bias, parallel_residual, tied_head;
    Rotary rotary;
    Rotary local_rotary; // of the sliding layers; of size 0 unless they have their own
    BlockShape fp8_block;
    int32_t start_token; // bos_token_id, or -1
    int end_count;
    int32_t end_tokens[END_TOKENS_MAX]; // any of which ends a text
    double step, tokens_seen;           // of the training, or NaN if the checkpoint does not say
    WeightStorage storage;              // no file sets it: native, unless the caller does
} ModelConfig;

static inline bool config_layer_is_cached(const ModelConfig *config, int layer) {
    return config->cached_places[layer] >= 0;
}

static inline bool config_has_delta(const ModelConfig *config) {
    return config->cached_count < config->layers;
}

static inline bool config_has_latent(const ModelConfig *config) {
    return config->latent.parts;
}

// Of one head's query, and of the key that it meets.
static inline int config_query_size(const ModelConfig *config) {
    return config->latent.plain_size + config->head_size;
}

static inline bool config_has_experts(const ModelConfig *config) {
    return config->banks[BANK_ROUTED].width;
}

static inline bool config_layer_has_mlp(const ModelConfig *config, int layer) {
    return !config->routed[layer] || config->family->experts.beside_attention;
}

static inline int config_first_layer(const ModelConfig *config, Half half) {
    return half == DECODER ? config->halves.layers[ENCODER] : 0;
}

static inline bool config_ends_text(const ModelConfig *config, int32_t token) {
    for (int i = 0; i < config->end_count; i++)
        if (config->end_tokens[i] == token)
            return true;
    return false;
}

// Adds a layer after those that are there.
static inline void config_add_layer(ModelConfig *config, bool cached, int window) {
    config->windows[config->layers] = window;
    config->cached_places[config->layers] = cached ? config->cached_count : -1;
    if (cached)
        config->cached_layers[config->cached_count++] = config->layers;
    config->layers++;
}

// The file that describes the model in a HubModel's `folder`.
char *config_path(const char *folder);

// `rope_scaling` is NULL, or replaces the model's own: "none", "linear:FACTOR" or "yarn:FACTOR".
bool config_read(ModelConfig *config, const char *path, const char *rope_scaling, GError **error);

// From the object that config.json holds, which gains the family's defaults. `error` is not NULL.
bool config_from_json(ModelConfig *config, json_t *settings, GError **error);

// Those of the folder's generation_config.json, if it has one. Chat models often name the end of a turn only there.
bool config_add_end_tokens(ModelConfig *config, const char *folder, GError **error);

// Refuses an id outside the vocabulary.
bool config_check_tokens(const ModelConfig *config, const int32_t *tokens, int64_t count, GError **error);
