#include "cache/engine_table.h"

#include "base/words.h"

#define AS(name_, format, offer_) .name = (name_), .keys = (format), .offer = OFFER_##offer_
#define SAME(name_, offer_) AS(name_, name_, offer_)
#define ON_TRITON .note = "runs on the Triton attention backend"
#define TURBOQUANT(name_, keys_, values_, rotates)                                                                     \
    AS(name_, keys_, STOCK), .values = (values_), .needs_power_of_two = (rotates), .exact_end_layers = 2,              \
        .note = "runs on the TurboQuant attention backend"
// FlashAttention 3 multiplies in fp8, so the queries are cast too.
#define E4M3_QUERIES .query_format = "e4m3"

// clang-format off
// CUDA has no attention kernel for iq4_nl in any build.
static const EngineType llama_cpp_types[] = {
    {SAME("f32", NEVER)}, {SAME("f16", STOCK)}, {SAME("bf16", STOCK)}, {SAME("q8_0", USUAL)}, {SAME("q5_1", BUILD)},
    {SAME("q5_0", BUILD)}, {SAME("q4_1", BUILD)}, {SAME("q4_0", STOCK)}, {SAME("iq4_nl", NEVER)}, {0}};

// Its CUDA attention takes any pair from Turing on. On a CPU it has no q5_0 or q5_1, and bf16 only for both sides.
static const EngineType ik_llama_cpp_types[] = {
    {SAME("f32", NEVER)}, {SAME("f16", STOCK)}, {SAME("bf16", NEVER)}, {SAME("q8_0", USUAL)}, {SAME("q6_0", STOCK)},
    {SAME("q5_1", NEVER)}, {SAME("q5_0", NEVER)}, {SAME("q4_1", STOCK)}, {AS("q4_0", "q4_0_refit", STOCK)},
    {SAME("iq4_nl", STOCK)}, {.name = "q8_KV"}, {0}};

static const EngineType vllm_types[] = {
    {AS("auto", "ref", DEFAULT)},
    {AS("float16", "f16", NEVER)},
    {AS("bfloat16", "bf16", NEVER)},
    {AS("fp8", "e4m3", USUAL), E4M3_QUERIES},
    {AS("fp8_e4m3", "e4m3", NEVER), E4M3_QUERIES},
    {AS("fp8_e5m2", "e5m2", STOCK)},
    {AS("fp8_scaled", "fp8", STOCK), E4M3_QUERIES, .unscaled = "fp8"},
    {AS("int8_per_token_head", "int8_head", STOCK), ON_TRITON},
    {AS("fp8_per_token_head", "fp8_head", STOCK), ON_TRITON},
    {AS("int4_per_token_head", "int4_head", STOCK), ON_TRITON, .needs_power_of_two = true},
    {TURBOQUANT("turboquant_k8v4", "e4m3", "q4_1_head", false)},
    {TURBOQUANT("turboquant_4bit_nc", "lloyd4_rot", "q4_1_head", true)},
    {TURBOQUANT("turboquant_k3v4_nc", "lloyd3_rot", "q4_1_head", true)},
    {TURBOQUANT("turboquant_3bit_nc", "lloyd3_rot", "q3_1_head", true)},
    {.name = "nvfp4"}, {.name = "nvfp4_4over6"}, {.name = "fp8_inc"}, {.name = "fp8_ds_mla"}, {0}};

static const EngineType sglang_types[] = {
    {AS("auto", "ref", DEFAULT)},
    {SAME("bf16", NEVER)},
    {AS("fp8_e4m3", "e4m3", USUAL), E4M3_QUERIES},
    {AS("fp8_e5m2", "e5m2", STOCK)},
    {AS("fp8_scaled", "fp8", STOCK), E4M3_QUERIES, .unscaled = "fp8_e4m3"},
    {AS("fp4_mx_block16", "mxfp4_g16", STOCK)},
    {.name = "mxfp8"}, {.name = "nvfp4"}, {0}};

static const EngineType exllamav3_types[] = {
    {AS("16", "ref", DEFAULT)}, {AS("2", "mid2_g32_rot32", STOCK)}, {AS("3", "mid3_g32_rot32", STOCK)},
    {AS("4", "mid4_g32_rot32", STOCK)}, {AS("5", "mid5_g32_rot32", STOCK)}, {AS("6", "mid6_g32_rot32", STOCK)},
    {AS("7", "mid7_g32_rot32", STOCK)}, {AS("8", "mid8_g32_rot32", USUAL)}, {0}};

static const EngineType heads_types[] = {{SAME("mm8", USUAL)}, {SAME("mm4", STOCK)}, {0}};

static const char *const vllm_families[] = {
    "llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "gpt_neox", "mixtral", "olmoe", "granitemoe",
    "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", NULL};

// Its Qwen3 has no place for the scales, and its other models do not map their names.
static const char *const sglang_families[] = {
    "llama", "mistral", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", NULL};
// clang-format on

#define GGML_FLAGS .first_flags = "-fa on", .type_flags = {" -ctk ", " -ctv "}

const ServingEngine serving_engines[] = {
    {.name = "llama.cpp",
     .types = llama_cpp_types,
     .has_type_per_side = true,
     .codes_latents = true,
     .rotation = ROTATES_BY_DEFAULT,
     .rotation_limits = {[SIDE_VALUES] = 64},
     .query_format = "q8_0",
     GGML_FLAGS,
     .build_flag = "-DGGML_CUDA_FA_ALL_QUANTS=ON"},
    {.name = "ik_llama.cpp",
     .types = ik_llama_cpp_types,
     .has_type_per_side = true,
     .has_bands = true,
     .codes_latents = true,
     .rotation = ROTATES_ON_REQUEST,
     GGML_FLAGS,
     .rotation_flags = {" -khad", " -vhad"}},
    {.name = "vllm",
     .types = vllm_types,
     .smallest_head = 32,
     .type_flags = {"--kv-cache-dtype "},
     .skip_flag = " --kv-cache-dtype-skip-layers ",
     .scaled_families = vllm_families,
     .has_head_scales = true,
     .serve_command = "vllm serve",
     .unscaled_symptom = "If vLLM logs \"Using KV cache scaling factor 1.0\", it has not read them; it can also miss "
                         "them without a word."},
    {.name = "sglang",
     .types = sglang_types,
     .type_flags = {"--kv-cache-dtype "},
     .scaled_families = sglang_families,
     .serve_command = "python -m sglang.launch_server --model-path",
     .unscaled_symptom = "If SGLang logs \"k_scale is not loaded\", it has not read them."},
    {.name = "exllamav3",
     .types = exllamav3_types,
     .has_type_per_side = true,
     .keeps_sliding_layers = true,
     .type_flags = {"-cq ", ","}},
    {.name = "heads", .types = heads_types, .has_wide_heads = true},
    {0},
};

const ServingEngine *engine_find(const char *name, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    Guess guess = guess_new(name);
    for (const ServingEngine *engine = serving_engines; engine->name; engine++) {
        if (g_ascii_strcasecmp(name, engine->name) == 0)
            return engine;
        guess_consider(&guess, engine->name);
        g_string_append_printf(known, "%s%s", known->len ? ", " : "", engine->name);
    }
    g_autofree char *hint = guess_hint(&guess);
    error_set(error, EXIT_BAD_INPUT, "unknown engine \"%s\"%s; there are %s", name, hint, known->str);
    return NULL;
}

const EngineType *engine_usual_type(const ServingEngine *engine) {
    const EngineType *type = engine->types;
    while (type->offer != OFFER_USUAL)
        type++;
    return type;
}

bool engine_reads_scales(const ServingEngine *engine, const ModelConfig *config) {
    return engine->scaled_families && g_strv_contains(engine->scaled_families, config->family->model_type);
}
