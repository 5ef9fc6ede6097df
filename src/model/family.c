#include "model/family.h"

// Text only, then the two multimodal forms.
static const Layout llama_layouts[] = {{"model.", "lm_head"},
                                       {"model.language_model.", "lm_head"},
                                       {"language_model.model.", "language_model.lm_head"},
                                       {0}};
static const Layout dbrx_layouts[] = {{"transformer.", "lm_head"}, {0}};
static const Layout neox_layouts[] = {{"gpt_neox.", "embed_out"}, {0}};
// A state dict alone or under "model", of a plain or a compiled module.
static const Layout luna_layouts[] = {{"", "lm_head"},
                                      {"model.", "model.lm_head"},
                                      {"_orig_mod.", "_orig_mod.lm_head"},
                                      {"model._orig_mod.", "model._orig_mod.lm_head"},
                                      {0}};

#define LLAMA_BODY                                                                                                     \
    .layouts = llama_layouts, .embedding = "embed_tokens", .layers = "layers", .final_norm = "norm",                   \
    .mixer_norm = "input_layernorm", .query = "self_attn.q_proj", .attention_out = "self_attn.o_proj"
#define LLAMA_ATTENTION LLAMA_BODY, .key = "self_attn.k_proj", .value = "self_attn.v_proj"
#define LLAMA_MLP .gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"
#define LLAMA_NAMES LLAMA_ATTENTION, LLAMA_MLP
#define HEAD_NORM_NAMES .query_norm = "self_attn.q_norm", .key_norm = "self_attn.k_norm"
#define AFTER_ATTENTION "post_attention_layernorm"
#define DELTA_NAMES                                                                                                    \
    .delta = {                                                                                                         \
        .in = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b", "linear_attn.in_proj_a"},  \
        .filter = "linear_attn.conv1d",                                                                                \
        .norm = "linear_attn.norm",                                                                                    \
        .out = "linear_attn.out_proj",                                                                                 \
        .decay_log = "linear_attn.A_log",                                                                              \
        .decay_bias = "linear_attn.dt_bias"}

// Qwen3.5's experts are published stacked, and those of its FP8 checkpoints one by one.
#define QWEN_EXPERTS                                                                                                   \
    .norm = AFTER_ATTENTION, .router = "mlp.gate", .each = "mlp.experts", .gate = "gate_proj", .up = "up_proj",        \
    .down = "down_proj", .all_in = {"mlp.experts.gate_up_proj"}, .all_out = "mlp.experts.down_proj"
#define QWEN_SHARED .shared = "mlp.shared_expert", .shared_gate = "mlp.shared_expert_gate"
#define MIXTRAL_EXPERTS                                                                                                \
    .norm = AFTER_ATTENTION, .router = "block_sparse_moe.gate", .each = "block_sparse_moe.experts", .gate = "w1",      \
    .up = "w3", .down = "w2"
#define LOCAL_EXPERTS .renamed = "{\"num_experts\": \"num_local_experts\"}"
#define QWEN_EXPERT_KEYS                                                                                               \
    .width = "moe_intermediate_size", .interval = "decoder_sparse_step", .dense_layers = "mlp_only_layers",            \
    .renormalized = {"norm_topk_prob", false}

#define LLAMA_KEYS .activation_key = "hidden_act", .epsilon_key = "rms_norm_eps", .theta_key = "rope_theta"
#define LLAMA_WITH(epsilon, theta, more_defaults)                                                                      \
    LLAMA_KEYS, .defaults = "{\"hidden_act\": \"silu\", \"rms_norm_eps\": " #epsilon ", \"rope_theta\": " #theta       \
                            ", " more_defaults "}"
#define LLAMA_LIKE(more_defaults) LLAMA_WITH(1e-6, 1e4, more_defaults)
#define ATTENTION_BIASES .qkv_bias = {"attention_bias", false}, .out_bias = {"attention_bias", false}

#define QWEN3_5(more_defaults)                                                                                         \
    LLAMA_LIKE("\"vocab_size\": 248320, \"num_attention_heads\": 16, \"head_dim\": 256, "                              \
               "\"max_position_embeddings\": 32768, \"partial_rotary_factor\": 0.25, "                                 \
               "\"full_attention_interval\": 4, \"linear_conv_kernel_dim\": 4, \"linear_num_key_heads\": 16, "         \
               "\"linear_num_value_heads\": 32, \"linear_key_head_dim\": 128, "                                        \
               "\"linear_value_head_dim\": 128, " more_defaults),                                                      \
        .supported = "{\"hidden_act\": [\"silu\", \"swish\"], \"output_gate_type\": [\"silu\", \"swish\"], "           \
                     "\"attn_output_gate\": [true]}",                                                                  \
        .rotary_share_key = "partial_rotary_factor", .interval_key = "full_attention_interval", .norms_add_one = true, \
        .gated_attention = true, ATTENTION_BIASES

#define QWEN_DEFAULTS "\"max_position_embeddings\": 32768, \"sliding_window\": 4096, \"max_window_layers\": 28"

#define T5_LIKE                                                                                                        \
    .has_encoder = true, .activation_key = "dense_act_fn", .epsilon_key = "layer_norm_epsilon",                        \
    .renamed = "{\"hidden_size\": \"d_model\", \"intermediate_size\": \"d_ff\", \"head_dim\": \"d_kv\", "              \
               "\"num_attention_heads\": \"num_heads\"}",                                                              \
    .defaults = "{\"layer_norm_epsilon\": 1e-6, \"head_dim\": 64}", .supported = "{\"router_dtype\": [\"float32\"]}"

static const Family families[] = {
    {
        .model_type = "llama",
        .gguf.architecture = "llama",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE("\"max_position_embeddings\": 2048"),
        ATTENTION_BIASES,
        .mlp_bias = {"mlp_bias", false},
    },
    {
        .model_type = "mistral",
        .gguf.architecture = "llama",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE("\"max_position_embeddings\": 131072, \"sliding_window\": 4096, \"num_key_value_heads\": 8"),
        .sliding = {NULL, true},
    },
    {
        .model_type = "qwen2",
        .gguf.architecture = "qwen2",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE(QWEN_DEFAULTS),
        .qkv_bias = {NULL, true},
        .sliding = {"use_sliding_window", false},
    },
    {
        .model_type = "qwen3",
        .gguf.architecture = "qwen3",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = AFTER_ATTENTION},
        LLAMA_LIKE(QWEN_DEFAULTS ", \"head_dim\": 128"),
        ATTENTION_BIASES,
        .sliding = {"use_sliding_window", false},
    },
    {
        .model_type = "qwen3_5_text",
        .multimodal_type = "qwen3_5",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = AFTER_ATTENTION, DELTA_NAMES},
        QWEN3_5("\"hidden_size\": 4096, \"intermediate_size\": 12288, \"num_hidden_layers\": 32, "
                "\"num_key_value_heads\": 4"),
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
        ATTENTION_BIASES,
        .sliding = {NULL, true},
    },
    {
        .model_type = "gpt_neox",
        .gguf = {"gptneox", true},
        .names = {.layouts = neox_layouts,
                  .embedding = "embed_in",
                  .layers = "layers",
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
        .norm_biases = true,
        .qkv_bias = {"attention_bias", true},
        .out_bias = {"attention_bias", true},
        .mlp_bias = {NULL, true},
        .parallel_residual = {"use_parallel_residual", true},
    },
    {
        .model_type = "luna",
        .gguf = {"gptneox", true},
        .names = {.layouts = luna_layouts,
                  .embedding = "wte",
                  .layers = "blocks",
                  .final_norm = "ln_f",
                  .mixer_norm = "ln1",
                  .fused_by_role = "attn.c_attn",
                  .attention_out = "attn.c_proj",
                  .mlp_norm = "ln2",
                  .up = "mlp.fc",
                  .down = "mlp.proj"},
        .defaults = "{\"hidden_act\": \"gelu\", \"layer_norm_eps\": 1e-5, \"rope_theta\": 1e4, "
                    "\"rotary_pct\": 0.25, \"tie_word_embeddings\": true, \"eos_token_id\": 0}",
        .activation_key = "hidden_act",
        .epsilon_key = "layer_norm_eps",
        .theta_key = "rope_theta",
        .rotary_share_key = "rotary_pct",
        .centred_norms = true,
        .norm_biases = true,
        .qkv_bias = {NULL, true},
        .out_bias = {NULL, true},
        .mlp_bias = {NULL, true},
    },
    {
        .model_type = "mixtral",
        .names = {LLAMA_ATTENTION, .experts = {MIXTRAL_EXPERTS}},
        LOCAL_EXPERTS,
        LLAMA_WITH(1e-5, 1e6,
                   "\"max_position_embeddings\": 131072, \"num_key_value_heads\": 8, \"num_experts\": 8, "
                   "\"num_experts_per_tok\": 2"),
        .experts = {.width = "intermediate_size", .renormalized = {NULL, true}},
        .sliding = {NULL, true},
    },
    {
        .model_type = "olmoe",
        .names = {LLAMA_ATTENTION, HEAD_NORM_NAMES, .experts = {QWEN_EXPERTS}},
        LLAMA_WITH(1e-5, 1e4, "\"max_position_embeddings\": 4096, \"num_experts\": 64, \"num_experts_per_tok\": 8"),
        .clip_key = "clip_qkv",
        .experts = {.width = "intermediate_size", .renormalized = {"norm_topk_prob", false}},
        .whole_norms = true,
        ATTENTION_BIASES,
    },
    {
        .model_type = "granitemoe",
        .names = {LLAMA_ATTENTION, .experts = {.norm = AFTER_ATTENTION,
                                               .router = "block_sparse_moe.router.layer",
                                               .all_in = {"block_sparse_moe.input_linear.weight"},
                                               .all_out = "block_sparse_moe.output_linear.weight"}},
        LOCAL_EXPERTS,
        LLAMA_LIKE("\"max_position_embeddings\": 2048, \"num_experts\": 8, \"num_experts_per_tok\": 2"),
        .experts = {.width = "intermediate_size", .renormalized = {NULL, true}},
        .multipliers = true,
        ATTENTION_BIASES,
    },
    {
        .model_type = "qwen2_moe",
        .names = {LLAMA_NAMES, .mlp_norm = AFTER_ATTENTION, .experts = {QWEN_EXPERTS, QWEN_SHARED}},
        LLAMA_LIKE("\"max_position_embeddings\": 32768, \"num_key_value_heads\": 16, \"num_experts\": 60, "
                   "\"num_experts_per_tok\": 4"),
        .supported = "{\"use_sliding_window\": [false]}",
        .experts = {QWEN_EXPERT_KEYS, .shared_width = "shared_expert_intermediate_size"},
        .qkv_bias = {"qkv_bias", true},
    },
    {
        .model_type = "qwen3_moe",
        .names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = AFTER_ATTENTION, .experts = {QWEN_EXPERTS}},
        LOCAL_EXPERTS,
        LLAMA_LIKE("\"max_position_embeddings\": 32768, \"num_key_value_heads\": 4, \"num_experts\": 128, "
                   "\"num_experts_per_tok\": 8"),
        .supported = "{\"use_sliding_window\": [false]}",
        .experts = {QWEN_EXPERT_KEYS},
        ATTENTION_BIASES,
    },
    {
        .model_type = "qwen3_5_moe_text",
        .multimodal_type = "qwen3_5_moe",
        .names = {LLAMA_ATTENTION, HEAD_NORM_NAMES, DELTA_NAMES, .experts = {QWEN_EXPERTS, QWEN_SHARED}},
        QWEN3_5("\"hidden_size\": 2048, \"num_hidden_layers\": 40, \"num_key_value_heads\": 2, "
                "\"num_experts\": 256, \"num_experts_per_tok\": 8, \"moe_intermediate_size\": 512, "
                "\"shared_expert_intermediate_size\": 512"),
        .experts = {.width = "moe_intermediate_size",
                    .shared_width = "shared_expert_intermediate_size",
                    .renormalized = {NULL, true}},
    },
    {
        .model_type = "deepseek_v2",
        .names = {LLAMA_BODY, LLAMA_MLP, .mlp_norm = AFTER_ATTENTION, .query_down = "self_attn.q_a_proj",
                  .query_norm = "self_attn.q_a_layernorm", .query_up = "self_attn.q_b_proj",
                  .key = "self_attn.kv_a_proj_with_mqa", .key_norm = "self_attn.kv_a_layernorm",
                  .expansion = "self_attn.kv_b_proj",
                  .experts = {QWEN_EXPERTS, .shared = "mlp.shared_experts", .linear_experts = true}},
        .renamed = "{\"num_experts\": \"n_routed_experts\"}",
        LLAMA_LIKE("\"max_position_embeddings\": 2048, \"kv_lora_rank\": 512, \"q_lora_rank\": 1536, "
                   "\"qk_rope_head_dim\": 64, \"qk_nope_head_dim\": 128, \"v_head_dim\": 128"),
        .supported = "{\"attention_bias\": [false], \"mlp_bias\": [false], \"moe_layer_freq\": [1], "
                     "\"scoring_func\": [\"softmax\"], \"topk_method\": [\"greedy\", \"group_limited_greedy\"]}",
        .experts = {.width = "moe_intermediate_size",
                    .shared_count = "n_shared_experts",
                    .first_layer = "first_k_dense_replace",
                    .scale = "routed_scaling_factor",
                    .renormalized = {"norm_topk_prob", false},
                    .lone_score_stays = true,
                    .grouped = true},
    },
    {
        .model_type = "dbrx",
        .names = {.layouts = dbrx_layouts,
                  .embedding = "wte",
                  .layers = "blocks",
                  .final_norm = "norm_f",
                  .mixer_norm = "norm_attn_norm.norm_1",
                  .fused_by_role = "norm_attn_norm.attn.Wqkv",
                  .attention_out = "norm_attn_norm.attn.out_proj",
                  .experts = {.norm = "norm_attn_norm.norm_2",
                              .router = "ffn.router.layer",
                              .all_in = {"ffn.experts.mlp.w1", "ffn.experts.mlp.v1"},
                              .all_out = "ffn.experts.mlp.w2",
                              .flat = true,
                              .linear_router = true}},
        .renamed =
            "{\"hidden_size\": \"d_model\", \"num_attention_heads\": \"n_heads\", "
            "\"num_hidden_layers\": \"n_layers\", \"max_position_embeddings\": \"max_seq_len\", "
            "\"num_key_value_heads\": \"attn_config.kv_n_heads\", \"clip_qkv\": \"attn_config.clip_qkv\", "
            "\"rope_theta\": \"attn_config.rope_theta\", \"hidden_act\": \"ffn_config.ffn_act_fn.name\", "
            "\"intermediate_size\": \"ffn_config.ffn_hidden_size\", "
            "\"num_experts\": \"ffn_config.moe_num_experts\", \"num_experts_per_tok\": \"ffn_config.moe_top_k\", "
            "\"weight_norm\": \"ffn_config.moe_normalize_expert_weights\"}",
        LLAMA_WITH(1e-5, 1e4,
                   "\"max_position_embeddings\": 2048, \"num_key_value_heads\": 1, \"num_experts\": 4, "
                   "\"num_experts_per_tok\": 1, \"weight_norm\": 1"),
        .supported = "{\"weight_norm\": [1, 1.0]}",
        .clip_key = "clip_qkv",
        .experts = {.width = "intermediate_size", .renormalized_unless_null = "weight_norm"},
        .centred_norms = true,
    },
    {
        .model_type = "arctic",
        .names = {LLAMA_ATTENTION, .mlp_norm = "residual_layernorm", .gate = "residual_mlp.w1", .up = "residual_mlp.w3",
                  .down = "residual_mlp.w2",
                  .experts = {MIXTRAL_EXPERTS, .linear_router = true, .linear_experts = true}},
        LOCAL_EXPERTS,
        LLAMA_WITH(1e-5, 1e6,
                   "\"max_position_embeddings\": 4096, \"num_experts\": 8, \"num_experts_per_tok\": 1, "
                   "\"moe_layer_frequency\": 2, \"parallel_attn_mlp_res\": false"),
        .supported = "{\"moe_layer_frequency\": [1], \"parallel_attn_mlp_res\": [true], \"sliding_window\": []}",
        .experts = {.width = "intermediate_size",
                    .renormalized = {NULL, true},
                    .lone_score_stays = true,
                    .beside_attention = true},
    },
    {.model_type = "t5", T5_LIKE},
    {.model_type = "switch_transformers", T5_LIKE, .experts = {.width = "d_ff"}},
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
