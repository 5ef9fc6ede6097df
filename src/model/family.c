#include "model/family.h"

// Text only, then the two multimodal forms.
static const Layout llama_layouts[] = {{"model.", "lm_head"},
                                       {"model.language_model.", "lm_head"},
                                       {"language_model.model.", "language_model.lm_head"},
                                       {0}};
static const Layout neox_layouts[] = {{"gpt_neox.", "embed_out"}, {0}};

#define LLAMA_NAMES                                                                                                    \
    .layouts = llama_layouts, .embedding = "embed_tokens", .final_norm = "norm", .mixer_norm = "input_layernorm",      \
    .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",                               \
    .attention_out = "self_attn.o_proj", .gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"
#define HEAD_NORM_NAMES .query_norm = "self_attn.q_norm", .key_norm = "self_attn.k_norm"
#define AFTER_ATTENTION "post_attention_layernorm"

#define LLAMA_LIKE(more_defaults)                                                                                      \
    .activation_key = "hidden_act", .epsilon_key = "rms_norm_eps", .theta_key = "rope_theta",                          \
    .defaults = "{\"hidden_act\": \"silu\", \"rms_norm_eps\": 1e-6, \"rope_theta\": 1e4, " more_defaults "}"

#define QWEN_DEFAULTS "\"max_position_embeddings\": 32768, \"sliding_window\": 4096, \"max_window_layers\": 28"

static const Family families[] = {
    {
        .model_type = "llama",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE("\"max_position_embeddings\": 2048"),
        .qkv_bias = {"attention_bias", false},
        .out_bias = {"attention_bias", false},
        .mlp_bias = {"mlp_bias", false},
    },
    {
        .model_type = "mistral",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE("\"max_position_embeddings\": 131072, \"sliding_window\": 4096, \"num_key_value_heads\": 8"),
        .sliding = {NULL, true},
    },
    {
        .model_type = "qwen2",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE(QWEN_DEFAULTS),
        .qkv_bias = {NULL, true},
        .sliding = {"use_sliding_window", false},
    },
    {
        .model_type = "qwen3",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE(QWEN_DEFAULTS ", \"head_dim\": 128"),
        .qkv_bias = {"attention_bias", false},
        .out_bias = {"attention_bias", false},
        .sliding = {"use_sliding_window", false},
    },
    {
        .model_type = "qwen3_5_text",
        .multimodal_type = "qwen3_5",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = AFTER_ATTENTION,
                  .delta = {.in = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b",
                                   "linear_attn.in_proj_a"},
                            .filter = "linear_attn.conv1d",
                            .norm = "linear_attn.norm",
                            .out = "linear_attn.out_proj",
                            .decay_log = "linear_attn.A_log",
                            .decay_bias = "linear_attn.dt_bias"}},
        LLAMA_LIKE("\"vocab_size\": 248320, \"hidden_size\": 4096, \"intermediate_size\": 12288, "
                   "\"num_hidden_layers\": 32, \"num_attention_heads\": 16, \"num_key_value_heads\": 4, "
                   "\"head_dim\": 256, \"max_position_embeddings\": 32768, \"partial_rotary_factor\": 0.25, "
                   "\"full_attention_interval\": 4, \"linear_conv_kernel_dim\": 4, \"linear_num_key_heads\": 16, "
                   "\"linear_num_value_heads\": 32, \"linear_key_head_dim\": 128, \"linear_value_head_dim\": 128"),
        .supported = "{\"hidden_act\": [\"silu\", \"swish\"], \"output_gate_type\": [\"silu\", \"swish\"], "
                     "\"attn_output_gate\": [true]}",
        .rotary_share_key = "partial_rotary_factor",
        .interval_key = "full_attention_interval",
        .norms_add_one = true,
        .gated_attention = true,
        .qkv_bias = {"attention_bias", false},
        .out_bias = {"attention_bias", false},
    },
    {
        .model_type = "gemma3_text",
        .multimodal_type = "gemma3",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mixer_post_norm = AFTER_ATTENTION,
                  .mlp_norm = "pre_feedforward_layernorm", .mlp_post_norm = "post_feedforward_layernorm"},
        .defaults = "{\"vocab_size\": 262208, \"hidden_size\": 2304, \"intermediate_size\": 9216, "
                    "\"num_hidden_layers\": 26, \"num_attention_heads\": 8, \"num_key_value_heads\": 4, "
                    "\"head_dim\": 256, \"hidden_activation\": \"gelu_pytorch_tanh\", \"rms_norm_eps\": 1e-6, "
                    "\"max_position_embeddings\": 131072, \"rope_theta\": 1e6, \"rope_local_base_freq\": 1e4, "
                    "\"query_pre_attn_scalar\": 256, \"sliding_window\": 4096, \"sliding_window_pattern\": 6, "
                    "\"tie_word_embeddings\": true}",
        .supported = "{\"attn_logit_softcapping\": [], \"final_logit_softcapping\": [], "
                     "\"use_bidirectional_attention\": [false]}",
        .activation_key = "hidden_activation",
        .epsilon_key = "rms_norm_eps",
        .theta_key = "rope_theta",
        .local_theta_key = "rope_local_base_freq",
        .interval_key = "sliding_window_pattern",
        .score_scale_key = "query_pre_attn_scalar",
        .norms_add_one = true,
        .scaled_embedding = true,
        .length_includes_scaling = true,
        .qkv_bias = {"attention_bias", false},
        .out_bias = {"attention_bias", false},
        .sliding = {NULL, true},
    },
    {
        .model_type = "gpt_neox",
        .names = {.layouts = neox_layouts,
                  .embedding = "embed_in",
                  .final_norm = "final_layer_norm",
                  .mixer_norm = "input_layernorm",
                  .fused_by_head = "attention.query_key_value",
                  .attention_out = "attention.dense",
                  .mlp_norm = AFTER_ATTENTION,
                  .up = "mlp.dense_h_to_4h",
                  .down = "mlp.dense_4h_to_h"},
        .defaults = "{\"hidden_act\": \"gelu\", \"layer_norm_eps\": 1e-5, \"rotary_emb_base\": 1e4, "
                    "\"rotary_pct\": 0.25, \"max_position_embeddings\": 2048}",
        .activation_key = "hidden_act",
        .epsilon_key = "layer_norm_eps",
        .theta_key = "rotary_emb_base",
        .rotary_share_key = "rotary_pct",
        .centred_norms = true,
        .qkv_bias = {"attention_bias", true},
        .out_bias = {"attention_bias", true},
        .mlp_bias = {NULL, true},
        .parallel_residual = {"use_parallel_residual", true},
    },
};

const Family *family_find(const char *model_type, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    for (const Family *family = families; family < families + G_N_ELEMENTS(families); family++) {
        if (g_str_equal(family->model_type, model_type) || g_strcmp0(family->multimodal_type, model_type) == 0)
            return family;
        g_string_append_printf(known, "%s%s", known->len ? ", " : "", family->model_type);
        if (family->multimodal_type)
            g_string_append_printf(known, ", %s", family->multimodal_type);
    }
    error_set(error, EXIT_BAD_INPUT, "unknown model family \"%s\"; kvcal runs %s", model_type, known->str);
    return NULL;
}
