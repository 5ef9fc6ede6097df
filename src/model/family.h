// A model family as data: what its config.json leaves unsaid, and what its tensors are called.
#pragma once

#include "base/error.h"

// Where a checkpoint keeps the language model.
typedef struct {
    const char *body; // the start of every name but the head's
    const char *head;
} Layout;

// Without ".weight" or ".bias"; a layer's names follow "layers." and its number. NULL for what the family lacks.
typedef struct {
    const Layout *layouts; // ends with an empty one
    const char *embedding, *final_norm;
    const char *mixer_norm, *mixer_post_norm; // before and after attention, or what stands in its place
    const char *query, *key, *value, *query_norm, *key_norm, *attention_out;
    const char *fused_by_head; // the query, key and value rows of head 0, then those of head 1, ...
    const char *mlp_norm, *mlp_post_norm, *gate, *up, *down;
    struct {
        const char *in[4], *filter, *norm, *out;
        const char *decay_log, *decay_bias; // whole names
    } delta;
} TensorNames;

// A setting that config.json may hold under `key`, if the family has one.
typedef struct {
    const char *key;
    bool otherwise;
} Switch;

typedef struct {
    const char *model_type;
    const char *multimodal_type; // of a config.json that holds this family's as its text_config
    TensorNames names;
    const char *defaults;  // JSON: transformers' values for the keys that config.json omits
    const char *supported; // JSON: for some keys, a list of the values that kvcal runs beside null
    const char *activation_key, *epsilon_key, *theta_key, *rotary_share_key;
    const char *local_theta_key; // if sliding layers have their own RoPE
    const char *interval_key;    // if, without layer_types, every n-th layer has full attention
    const char *score_scale_key; // if another number than the head size scales the attention scores
    bool centred_norms;
    bool norms_add_one;           // to their weights
    bool gated_attention;         // each head's query rows are followed by as many for a gate on its output
    bool scaled_embedding;        // by the root of the width
    bool length_includes_scaling; // max_position_embeddings does, even with linear RoPE scaling
    Switch qkv_bias, out_bias, mlp_bias, parallel_residual, sliding;
} Family;

static inline bool family_has_delta(const Family *family) {
    return family->names.delta.out;
}

static inline bool family_has_post_norms(const Family *family) {
    return family->names.mixer_post_norm;
}

const Family *family_find(const char *model_type, GError **error);
