#include "cache/engine_table.h"

#define SAME(name_)                                                                                                    \
    { .name = (name_), .keys = (name_) }
#define AS(name_, format)                                                                                              \
    { .name = (name_), .keys = (format) }
#define NOT_SIMULATED(name_)                                                                                           \
    { .name = (name_) }
#define TURBOQUANT(name_, keys_, values_, rotates)                                                                     \
    { .name = (name_), .keys = (keys_), .values = (values_), .needs_power_of_two = (rotates), .exact_end_layers = 2 }

// clang-format off
static const EngineType llama_cpp_types[] = {
    SAME("f32"), SAME("f16"), SAME("bf16"), SAME("q8_0"), SAME("q5_1"), SAME("q5_0"), SAME("q4_1"), SAME("q4_0"),
    SAME("iq4_nl"), {0}};

static const EngineType ik_llama_cpp_types[] = {
    SAME("f32"), SAME("f16"), SAME("bf16"), SAME("q8_0"), SAME("q6_0"), SAME("q5_1"), SAME("q5_0"), SAME("q4_1"),
    AS("q4_0", "q4_0_refit"), SAME("iq4_nl"), NOT_SIMULATED("q8_KV"), {0}};

// fp8_scaled is no value of either engine's flag: it is fp8_e4m3 with calibrated scales in the checkpoint.
static const EngineType vllm_types[] = {
    AS("float16", "f16"),
    AS("bfloat16", "bf16"),
    AS("fp8", "e4m3"),
    AS("fp8_e4m3", "e4m3"),
    AS("fp8_e5m2", "e5m2"),
    AS("fp8_scaled", "fp8"),
    AS("int8_per_token_head", "int8_head"),
    AS("fp8_per_token_head", "fp8_head"),
    {.name = "int4_per_token_head", .keys = "int4_head", .needs_power_of_two = true},
    TURBOQUANT("turboquant_k8v4", "e4m3", "q4_1_head", false),
    TURBOQUANT("turboquant_4bit_nc", "lloyd4_rot", "q4_1_head", true),
    TURBOQUANT("turboquant_k3v4_nc", "lloyd3_rot", "q4_1_head", true),
    TURBOQUANT("turboquant_3bit_nc", "lloyd3_rot", "q3_1_head", true),
    NOT_SIMULATED("nvfp4"), NOT_SIMULATED("nvfp4_4over6"), NOT_SIMULATED("fp8_inc"), NOT_SIMULATED("fp8_ds_mla"), {0}};

static const EngineType sglang_types[] = {
    SAME("bf16"),
    AS("fp8_e4m3", "e4m3"),
    AS("fp8_e5m2", "e5m2"),
    AS("fp8_scaled", "fp8"),
    AS("fp4_mx_block16", "mxfp4_g16"),
    NOT_SIMULATED("mxfp8"), NOT_SIMULATED("nvfp4"), {0}};

static const EngineType exllamav3_types[] = {
    AS("2", "mid2_g32_rot32"), AS("3", "mid3_g32_rot32"), AS("4", "mid4_g32_rot32"), AS("5", "mid5_g32_rot32"),
    AS("6", "mid6_g32_rot32"), AS("7", "mid7_g32_rot32"), AS("8", "mid8_g32_rot32"), {0}};
// clang-format on

const ServingEngine serving_engines[] = {
    {.name = "llama.cpp",
     .types = llama_cpp_types,
     .has_type_per_side = true,
     .codes_latents = true,
     .rotation = ROTATES_BY_DEFAULT,
     .rotation_limits = {[SIDE_VALUES] = 64},
     .query_format = "q8_0"},
    {.name = "ik_llama.cpp",
     .types = ik_llama_cpp_types,
     .has_type_per_side = true,
     .codes_latents = true,
     .rotation = ROTATES_ON_REQUEST},
    {.name = "vllm", .types = vllm_types, .smallest_head = 32},
    {.name = "sglang", .types = sglang_types},
    {.name = "exllamav3", .types = exllamav3_types, .has_type_per_side = true, .keeps_sliding_layers = true},
    {0},
};
