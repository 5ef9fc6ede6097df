// A model family as data: what its config.json leaves unsaid, and what its tensors are called.
#pragma once

#include "base/error.h"

// Where a checkpoint keeps the language model.
typedef struct {
    const char *body; // the start of every name but the head's
    const char *head;
} Layout;

typedef struct {
    const char *norm, *router;
    const char *each, *shared;    // before an expert's number, and the shared experts'
    const char *gate, *up, *down; // after either
    const char *shared_gate;
    // Whole names of [experts, outputs, inputs] tensors, which a checkpoint may hold instead: gate and up, as one or
    // two.
    const char *all_in[2], *all_out;
    bool flat; // all of those are [experts * expert width, width] instead
    // Whether transformers holds these as linear modules, which are all that bitsandbytes rounds.
    bool linear_router, linear_experts;
} ExpertNames;

// Without ".weight" or ".bias"; a layer's names follow `layers` and its number. NULL for what the family lacks.
typedef struct {
    const Layout *layouts; // ends with an empty one
    const char *embedding, *layers, *final_norm;
    const char *mixer_norm, *mixer_post_norm; // before and after attention, or what stands in its place
    const char *query, *key, *value, *query_norm, *key_norm, *attention_out;
    const char *fused_by_head; // the query, key and value rows of head 0, then those of head 1, ...
    const char *fused_by_role; // all query rows, then the keys', then the values'
    // In latent attention `key` gives the latent and the rotary key, and `key_norm` norms the latent. The two products
    // here, with `query_norm` between them, may stand in for `query`.
    const char *query_down, *query_up, *expansion;
    const char *mlp_norm, *mlp_post_norm, *gate, *up, *down;
    struct {
        const char *in[4], *filter, *norm, *out;
        const char *decay_log, *decay_bias; // whole names
    } delta;
    ExpertNames experts;
} TensorNames;

// A setting that config.json may hold under `key`, if the family has one.
typedef struct {
    const char *key;
    bool otherwise;
} Switch;

// The keys of a mixture of experts, beside num_experts and num_experts_per_tok. Only the first is needed.
typedef struct {
    const char *width;
    const char *shared_width, *shared_count; // in values, or in experts
    const char *interval, *first_layer,
        *dense_layers; // every n-th layer has experts, from one on, but not a list of them
    const char *scale; // of scores that are not renormalized
    Switch renormalized;
    const char *renormalized_unless_null; // in its place
    bool lone_score_stays;                // it is not renormalized if it is the only one
    bool grouped;                         // topk_method may ask for n_group and topk_group
    // The experts read the layer's input, while a dense MLP as wide as the model follows attention.
    bool beside_attention;
} ExpertKeys;

typedef struct {
    const char *model_type;
    const char *multimodal_type; // of a config.json that holds this family's as its text_config
    TensorNames names;
    const char *renamed;   // JSON: for some keys, what config.json may call them; "a.b" is b in the object a
    const char *defaults;  // JSON: transformers' values for the keys that config.json omits
    const char *supported; // JSON: for some keys, a list of the values that kvcal runs beside null
    const char *activation_key, *epsilon_key, *theta_key, *rotary_share_key;
    const char *local_theta_key; // if sliding layers have their own RoPE
    const char *interval_key;    // if, without layer_types, every n-th layer has full attention
    const char *score_scale_key; // if another number than the head size scales the attention scores
    const char *clip_key;        // if queries, keys and values are limited before RoPE
    ExpertKeys experts;
    struct {
        const char *architecture; // llama.cpp's, if kvcal exports the family
        bool needs_head;          // as a matrix of its own, even if it is tied
    } gguf;
    bool has_encoder; // then encoder_decoder.c knows its other keys and its tensors
    bool centred_norms, norm_biases;
    bool whole_norms;             // the query and key norms span all heads
    bool multipliers;             // Granite's: on the embedding, the scores, the branches and the logits
    bool norms_add_one;           // to their weights
    bool gated_attention;         // each head's query rows are followed by as many for a gate on its output
    bool scaled_embedding;        // by the root of the width
    bool length_includes_scaling; // max_position_embeddings does, even with linear RoPE scaling
    Switch qkv_bias, out_bias, mlp_bias, parallel_residual, sliding;
} Family;

static inline bool family_has_delta(const Family *family) {
    return family->names.delta.out;
}

static inline bool family_has_latent(const Family *family) {
    return family->names.expansion;
}

static inline bool family_has_experts(const Family *family) {
    return family->experts.width;
}

static inline bool family_has_post_norms(const Family *family) {
    return family->names.mixer_post_norm;
}

const Family *family_find(const char *model_type, GError **error);
