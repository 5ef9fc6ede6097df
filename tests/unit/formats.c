#include "cache/arm_list.h"
#include "tests/unit/unit.h"

enum { SIZE = 128 };

static Format named(const char *name) {
    Format format;
    assert_true(format_parse(&format, name, NULL));
    return format;
}

static double error_on_normal_data(const char *name) {
    enum { VECTORS = 2048 };
    Format format = named(name);
    double sum = 0;
    for (int vector = 0; vector < VECTORS; vector++) {
        float x[SIZE], stored[SIZE];
        for (int i = 0; i < SIZE; i++)
            stored[i] = x[i] = next_normal();
        format_round_trip(stored, 1, SIZE, format, &(float){1}, 5, false);
        for (int i = 0; i < SIZE; i++)
            sum += pow(stored[i] - x[i], 2);
    }
    return sum / (VECTORS * SIZE);
}

// The expected values come from a separate statement of each rule in double precision.
TEST(errors_on_normal_data_are_the_known_ones) {
    assert_near(error_on_normal_data("mm2"), 0.250, 0.02);
    assert_near(error_on_normal_data("mm4"), 0.00994, 0.02);
    assert_near(error_on_normal_data("mm8"), 3.44e-5, 0.02);
    assert_near(error_on_normal_data("q4_g32"), 0.00738, 0.02);
    assert_near(error_on_normal_data("q4_g32_rot"), 0.00738, 0.02);
    assert_near(error_on_normal_data("q3_g32"), 0.0305, 0.02);
}

// Lloyd-Max levels are the best that values can have one by one. With an error orthogonal to the input, their mean
// squared error D becomes D / (1 - D).
TEST(the_trellis_beats_the_best_scalar_code) {
    const double lloyd_max[] = {0.3634, 0.1175, 0.03455, 0.009501, 0.002505, 0.000644, 0.000164, 0.0000412};
    for (int bits = 1; bits <= 8; bits++) {
        g_autofree char *name = g_strdup_printf("fit%d", bits);
        double error = error_on_normal_data(name), scalar = lloyd_max[bits - 1] / (1 - lloyd_max[bits - 1]);
        assert_true(error > pow(4, -bits)); // the rate-distortion bound
        assert_true(error < (bits == 1 ? 0.85 : 0.75) * scalar);
    }
}

TEST(the_trellis_error_is_orthogonal_to_the_input) {
    for (int size = 8; size <= HEAD_SIZE_MAX; size += 8) {
        float x[HEAD_SIZE_MAX], stored[HEAD_SIZE_MAX];
        for (int i = 0; i < size; i++)
            stored[i] = x[i] = 30 * next_normal();
        format_round_trip(stored, 1, size, named("fit3"), &(float){1}, 5, false);
        double energy = 0, overlap = 0;
        for (int i = 0; i < size; i++) {
            energy += x[i] * x[i];
            overlap += x[i] * stored[i];
        }
        assert_near(overlap, energy, 1e-3);
    }
}

TEST(errors_of_other_scales_are_the_known_ones) {
    assert_near(error_on_normal_data("s3_g32"), 0.0262, 0.02);
    assert_near(error_on_normal_data("q4_0"), 0.00738, 0.02);
    assert_near(error_on_normal_data("q8_0"), 2.86e-5, 0.02);
    assert_near(error_on_normal_data("int4_g64"), 0.0116, 0.02);
}

TEST(rotation_is_the_sylvester_matrix_on_each_block) {
    const int sizes[][2] = {{8, 8}, {64, 64}, {80, 16}, {96, 32}, {256, 256}};
    for (size_t s = 0; s < G_N_ELEMENTS(sizes); s++)
        for (int row = 0, size = sizes[s][0], block = sizes[s][1]; row < size; row++) {
            float x[HEAD_SIZE_MAX] = {0};
            x[row] = 1;
            format_enter(x, size, named("mm4_rot"));
            for (int col = 0; col < size; col++) {
                double sign = __builtin_parity(row % block & col % block) ? -1 : 1;
                assert_near(x[col], row / block == col / block ? sign / sqrt(block) : 0, 1e-6);
            }
        }
}

TEST(awkward_vectors_stay_finite_and_close) {
    const char *names[] = {"mm2",      "mm8",   "mm4_rot", "q2_g16", "q8_g128", "q4_g32_rot", "f16",        "s3_g32",
                           "int4_g64", "kivi2", "q4_0",    "q5_1",   "q8_0",    "iq4_nl",     "q4_0_refit", "lloyd4"};
    const float constants[] = {0, -0.0f, 1, -3.25f, 1e-42f, 1e-9f, 4000, 1e30f};
    for (size_t n = 0; n < G_N_ELEMENTS(names); n++)
        for (size_t c = 0; c < G_N_ELEMENTS(constants); c++) {
            float x[SIZE];
            for (int i = 0; i < SIZE; i++)
                x[i] = constants[c];
            format_round_trip(x, 1, SIZE, named(names[n]), &(float){1}, 5, false);
            for (int i = 0; i < SIZE; i++)
                assert_true(constants[c] > F16_MAX ? isfinite(x[i])
                                                   : fabsf(x[i] - constants[c]) <= 1e-3f * fabsf(constants[c]) + 1e-8f);
        }
}

// One of each spelling.
static const char *const all_names[] = {
    "ref",       "f16",      "bf16",       "f32",        "e4m3",      "e5m2",     "fp8",
    "mm4",       "q4_g32",   "q4_g32_rot", "s3_g32_rot", "d5",        "int4_g64", "mid3_g32_rot32",
    "kivi2",     "q5_0",     "q4_0_refit", "q4_1",       "q8_0",      "iq4_nl",   "q3_1_head",
    "int8_head", "fp8_head", "int4_head",  "lloyd3",     "mxfp4_g16", "fit4",     "fit2_post"};

static const float unit_scales[SCALES_MAX] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

TEST(a_nan_is_not_hidden_and_none_is_made) {
    const float thirds[] = {NAN, 0, 1e-42f, 3e5f, -1e15f};
    for (size_t n = 0; n < G_N_ELEMENTS(all_names); n++)
        for (size_t t = 0; t < G_N_ELEMENTS(thirds); t++) {
            float x[SIZE] = {0, 0, thirds[t]};
            format_round_trip(x, 1, SIZE, named(all_names[n]), unit_scales, 5, true);
            for (int i = 0; i < SIZE; i++)
                assert_true(t ? isfinite(x[i]) : isnan(x[2]));
        }
}

TEST(names_come_back_and_others_are_refused) {
    for (size_t n = 0; n < G_N_ELEMENTS(all_names); n++) {
        g_autofree char *name = format_name(named(all_names[n]));
        assert_string_equal(name, all_names[n]);
    }
    const char *others[] = {"",           "q",           "d4",      "d7",       "q3_0",
                            "q8_1",       "kivi5",       "mm04",    "mm4_rot4", "mm4_rot48",
                            "mm4_rot512", "mm4_rot_rot", "f16_rot", "fit4_rot", "q4_g99999999999999999999",
                            "mm4 "};
    for (size_t n = 0; n < G_N_ELEMENTS(others); n++)
        assert_false(format_parse(&(Format){0}, others[n], NULL));
}

static double bits_of(const char *name, int window, int64_t length) {
    ModelConfig config = {.kv_heads = 3, .head_size = 64};
    config_add_layer(&config, true, window);
    config_add_layer(&config, true, 0);
    g_autoptr(GPtrArray) arms = arm_list_parse(name, &config, NULL);
    return arm_bits(arms->pdata[arms->len - 1], length);
}

TEST(bits_count_every_byte) {
    assert_near(bits_of("ref", 0, 2048), 16, 0);
    assert_near(bits_of("mm4", 0, 2048), 4.5, 0);
    assert_near(bits_of("q8_g32/q3_g16_rot", 0, 2048), (8.5 + 4) / 2, 0);
    assert_near(bits_of("q4_g32+sinks4+recent32", 0, 2048), (36 * 16 + 2012 * 4.5) / 2048, 1e-7);
    assert_near(bits_of("mm2+recent32+sinks4", 0, 20), 16, 0);
    // The sliding layer holds 100 tokens, and still has the room that its sinks took.
    assert_near(bits_of("mm4+sinks4+recent8", 100, 1000), (24 * 16 + 1080 * 4.5) / 1100, 1e-7);
    assert_near(bits_of("d5/d6_rot", 0, 2048), (3.15625 + 3.1875) / 2, 0);
    assert_near(bits_of("int4_g64", 0, 2048), 4.5, 0);
    assert_near(bits_of("kivi2", 0, 2048), (32 * 16 + 2016 * 3) / 2048.0, 1e-7);
    // The coded keys, 4 to 32, need the ranges of two groups.
    assert_near(bits_of("kivi4/ref+sinks4", 0, 65), ((36 * 16 + 29 * 4 + 2 * 32) / 65.0 + 16) / 2, 1e-7);
}

TEST(bits_are_those_that_the_engines_state) {
    const struct {
        const char *arm;
        double bits;
    } arms[] = {{"llama.cpp:f32", 32},
                {"llama.cpp:q8_0", 8.5},
                {"llama.cpp:q5_1", 6},
                {"llama.cpp:q5_0", 5.5},
                {"llama.cpp:q4_1", 5},
                {"llama.cpp:q4_0", 4.5},
                {"llama.cpp:iq4_nl", 4.5},
                {"ik_llama.cpp:q6_0", 6.5},
                {"ik_llama.cpp:q4_0", 4.5},
                {"vllm:fp8", 8},
                {"vllm:fp8_scaled", 8},
                {"vllm:int8_per_token_head", 8.25},
                {"vllm:fp8_per_token_head", 8.25},
                {"vllm:int4_per_token_head", 4.25},
                {"vllm:turboquant_k8v4", (28 * 6.125 + 4 * 16) / 32},
                {"vllm:turboquant_4bit_nc", (28 * 4.1875 + 4 * 16) / 32},
                {"vllm:turboquant_k3v4_nc", (28 * 3.6875 + 4 * 16) / 32},
                {"vllm:turboquant_3bit_nc", (28 * 3.1875 + 4 * 16) / 32},
                {"sglang:fp4_mx_block16", 4.5},
                {"exllamav3:5/3", 4.5}};
    ModelConfig config = {.kv_heads = 2, .head_size = 128};
    for (int layer = 0; layer < 32; layer++)
        config_add_layer(&config, true, 0);
    for (size_t i = 0; i < G_N_ELEMENTS(arms); i++) {
        g_autoptr(GPtrArray) list = arm_list_parse(arms[i].arm, &config, NULL);
        assert_near(arm_bits(list->pdata[1], 100), arms[i].bits, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(errors_on_normal_data_are_the_known_ones),
                                       cmocka_unit_test(the_trellis_beats_the_best_scalar_code),
                                       cmocka_unit_test(the_trellis_error_is_orthogonal_to_the_input),
                                       cmocka_unit_test(errors_of_other_scales_are_the_known_ones),
                                       cmocka_unit_test(rotation_is_the_sylvester_matrix_on_each_block),
                                       cmocka_unit_test(awkward_vectors_stay_finite_and_close),
                                       cmocka_unit_test(a_nan_is_not_hidden_and_none_is_made),
                                       cmocka_unit_test(names_come_back_and_others_are_refused),
                                       cmocka_unit_test(bits_are_those_that_the_engines_state),
                                       cmocka_unit_test(bits_count_every_byte)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
