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
        format_round_trip(stored, SIZE, format, NULL, 5);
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
    assert_near(error_on_normal_data("s3_g32"), 0.0262, 0.02);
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
        format_round_trip(stored, size, named("fit3"), NULL, 5);
        double energy = 0, overlap = 0;
        for (int i = 0; i < size; i++) {
            energy += x[i] * x[i];
            overlap += x[i] * stored[i];
        }
        assert_near(overlap, energy, 1e-3);
    }
}

TEST(rotation_is_the_sylvester_matrix_on_each_block) {
    const int sizes[][2] = {{8, 8}, {64, 64}, {80, 16}, {96, 32}, {256, 256}};
    for (size_t s = 0; s < G_N_ELEMENTS(sizes); s++)
        for (int row = 0, size = sizes[s][0], block = sizes[s][1]; row < size; row++) {
            float x[HEAD_SIZE_MAX] = {0};
            x[row] = 1;
            format_rotate(x, size, named("mm4_rot"));
            for (int col = 0; col < size; col++) {
                double sign = __builtin_parity(row % block & col % block) ? -1 : 1;
                assert_near(x[col], row / block == col / block ? sign / sqrt(block) : 0, 1e-6);
            }
        }
}

TEST(awkward_vectors_stay_finite_and_close) {
    const char *names[] = {"mm2", "mm8", "mm4_rot", "q2_g16", "q8_g128", "q4_g32_rot", "f16"};
    const float constants[] = {0, -0.0f, 1, -3.25f, 1e-42f, 1e-9f, 4000, 1e30f};
    for (size_t n = 0; n < G_N_ELEMENTS(names); n++)
        for (size_t c = 0; c < G_N_ELEMENTS(constants); c++) {
            float x[SIZE];
            for (int i = 0; i < SIZE; i++)
                x[i] = constants[c];
            format_round_trip(x, SIZE, named(names[n]), NULL, 5);
            for (int i = 0; i < SIZE; i++)
                assert_true(constants[c] > F16_MAX ? isfinite(x[i])
                                                   : fabsf(x[i] - constants[c]) <= 1e-3f * fabsf(constants[c]) + 1e-8f);
        }
}

TEST(a_nan_is_not_hidden) {
    const char *names[] = {"mm4", "q4_g32", "q4_g32_rot", "f16", "bf16", "fit4"};
    for (size_t n = 0; n < G_N_ELEMENTS(names); n++) {
        float x[SIZE] = {1, 2, NAN};
        format_round_trip(x, SIZE, named(names[n]), NULL, 5);
        assert_true(isnan(x[2]));
    }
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
    // The sliding layer holds 100 tokens, and its sinks are gone.
    assert_near(bits_of("mm4+sinks4+recent8", 100, 1000), (20 * 16 + 1080 * 4.5) / 1100, 1e-7);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(errors_on_normal_data_are_the_known_ones),
                                       cmocka_unit_test(the_trellis_beats_the_best_scalar_code),
                                       cmocka_unit_test(the_trellis_error_is_orthogonal_to_the_input),
                                       cmocka_unit_test(rotation_is_the_sylvester_matrix_on_each_block),
                                       cmocka_unit_test(awkward_vectors_stay_finite_and_close),
                                       cmocka_unit_test(a_nan_is_not_hidden),
                                       cmocka_unit_test(bits_count_every_byte)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
