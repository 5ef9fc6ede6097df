// libkvcal through its header alone.
#include <string.h>

#include "include/kvcal.h"
#include "tests/unit/unit.h"

enum { SIZE = 32, HEADS = 4, WIDTH = 2 * SIZE, TOKENS = 150, WINDOW = 50, FULL = 0, SLIDING = 1 };

static const char CONFIG[] = "{\"model_type\": \"qwen2\", \"hidden_size\": 128, \"intermediate_size\": 8, "
                             "\"vocab_size\": 8, \"num_hidden_layers\": 2, \"num_attention_heads\": 4, "
                             "\"num_key_value_heads\": 2, \"use_sliding_window\": true, \"sliding_window\": 50, "
                             "\"max_window_layers\": 1}";

typedef struct {
    float keys[TOKENS][WIDTH], values[TOKENS][WIDTH];
} Tokens;

static Tokens given;

#define assert_ok(call) assert_int_equal(call, KVCAL_OK)

static void assert_refused(KvcalStatus status, const char *cause) {
    assert_int_equal(status, KVCAL_BAD_INPUT);
    if (!strstr(kvcal_error(), cause))
        fail_msg("%s", kvcal_error());
}

// The arm is closed at once: its cache keeps it.
static KvcalCache *open_cache(const char *name, int64_t room) {
    KvcalArm *arm;
    KvcalCache *cache;
    assert_ok(kvcal_arm_open(&arm, CONFIG, name));
    assert_ok(kvcal_cache_open(&cache, arm, room));
    kvcal_arm_close(arm);
    return cache;
}

static void append(KvcalCache *cache, int layer, int first, int end) {
    assert_ok(kvcal_append(cache, layer, given.keys[first], given.values[first], end - first));
}

static Tokens *read_held(KvcalCache *cache, int layer) {
    Tokens *held = g_new0(Tokens, 1);
    assert_ok(kvcal_read(cache, layer, held->keys[0], held->values[0], layer == SLIDING ? WINDOW : TOKENS));
    return held;
}

static double attention_of(const Tokens *held, int count, const float *query, int head, int value) {
    double sum = 0, weights = 0;
    for (int token = 0, first = head / 2 * SIZE; token < count; token++) {
        double score = 0;
        for (int i = 0; i < SIZE; i++)
            score += (double)query[head * SIZE + i] * held->keys[token][first + i];
        weights += exp(score / sqrt(SIZE));
        sum += exp(score / sqrt(SIZE)) * held->values[token][first + value];
    }
    return sum / weights;
}

TEST(attention_reads_what_is_read_back) {
    KvcalCache *cache = open_cache("q8_0/q4_g32_rot+sinks2+recent5", TOKENS);
    const float *query = given.keys[7];
    for (int layer = FULL; layer <= SLIDING; layer++) {
        int count = layer == SLIDING ? WINDOW : TOKENS;
        float out[HEADS * SIZE];
        append(cache, layer, 0, TOKENS);
        assert_ok(kvcal_attend(cache, layer, out, query));
        g_autofree Tokens *held = read_held(cache, layer);
        for (int i = 0; i < HEADS * SIZE; i++)
            assert_float_equal(out[i], attention_of(held, count, query, i / SIZE, i % SIZE), 1e-4);
        for (int token = 0; token < count; token++)
            assert_float_equal(held->keys[token][3], given.keys[TOKENS - count + token][3], 0.02);
    }
    int wide = 2 * SIZE, q8 = SIZE + 2, q4 = SIZE / 2 + 2;
    assert_int_equal(kvcal_cache_bytes(cache), 2 * (2 * 7 * 2 * wide + (TOKENS - 7 + WINDOW - 5) * (q8 + q4)));
    kvcal_cache_close(cache);
}

TEST(growing_and_copying_change_nothing) {
    static const char *const arms[] = {"ref", "kivi2+sinks3", "mm3/iq4_nl+sinks4+recent9"};
    for (size_t arm = 0; arm < G_N_ELEMENTS(arms); arm++)
        for (int layer = FULL; layer <= SLIDING; layer++) {
            KvcalCache *whole = open_cache(arms[arm], TOKENS), *grown = open_cache(arms[arm], 0), *copy;
            append(whole, layer, 0, TOKENS);
            for (int token = 0; token < TOKENS; token++) {
                assert_ok(kvcal_cache_copy(&copy, grown));
                append(grown, layer, 0, 2);
                kvcal_cache_close(grown);
                append(grown = copy, layer, token, token + 1);
            }
            g_autofree Tokens *expected = read_held(whole, layer), *found = read_held(grown, layer);
            assert_memory_equal(found, expected, sizeof(Tokens));
            assert_in_range(kvcal_cache_bytes(grown), kvcal_cache_bytes(whole), kvcal_cache_bytes(whole) * 9 / 8);
            kvcal_cache_close(whole);
            kvcal_cache_close(grown);
        }
}

TEST(a_wrong_arm_is_an_error) {
    static const char *const cases[][3] = {
        {NULL, "f16", "config_json is NULL"},
        {"model/config.json", "f16", "must be the text of a config.json"},
        {"{\"model_type\": \"llama\"}", "f16", "num_hidden_layers"},
        {CONFIG, NULL, "name is NULL"},
        {CONFIG, "", "unknown format"},
        {CONFIG, "fit4", "needs fitted tables"},
        {CONFIG, "d5", "needs scales"},
        {CONFIG, "int4_g64", "do not divide the head size"},
        {CONFIG, "plan:absent", "cannot read absent/plan.json"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        KvcalArm *arm = (KvcalArm *)&given;
        assert_refused(kvcal_arm_open(&arm, cases[i][0], cases[i][1]), cases[i][2]);
        assert_null(arm);
    }
    assert_refused(kvcal_load_plugin("absent.so"), "cannot read absent.so");
}

TEST(a_wrong_call_is_an_error) {
    KvcalCache *cache = open_cache("q4_0", 0), *other = cache;
    float *floats = given.keys[0];
    assert_refused(kvcal_cache_open(&other, NULL, 1), "arm is NULL");
    assert_null(other);
    assert_refused(kvcal_cache_open(&other, NULL, -1), "tokens is -1");
    assert_refused(kvcal_cache_copy(&other, NULL), "cache is NULL");
    assert_refused(kvcal_attend(cache, FULL, floats, floats), "holds no token");
    assert_refused(kvcal_append(cache, 2, floats, floats, 1), "there is no layer 2");
    assert_refused(kvcal_append(cache, FULL, floats, NULL, 1), "values is NULL");
    assert_refused(kvcal_append(cache, FULL, floats, floats, INT64_MAX), "must be from 0 to");
    assert_refused(kvcal_read(cache, FULL, floats, floats, 1), "from 0 to 0, what the layer holds");
    assert_ok(kvcal_read(cache, SLIDING, NULL, NULL, 0));
    append(cache, SLIDING, 0, TOKENS);
    assert_refused(kvcal_read(cache, SLIDING, floats, floats, WINDOW + 1), "from 0 to 50");
    kvcal_cache_close(cache);
}

static void *fail_elsewhere([[maybe_unused]] void *nothing) {
    kvcal_load_plugin("other.so");
    return NULL;
}

TEST(each_thread_has_its_own_error) {
    KvcalStatus status = kvcal_load_plugin(NULL);
    g_thread_join(g_thread_new(NULL, fail_elsewhere, NULL));
    assert_refused(status, "path is NULL");
}

int main(void) {
    for (int i = 0; i < TOKENS * WIDTH; i++) {
        given.keys[i / WIDTH][i % WIDTH] = next_normal();
        given.values[i / WIDTH][i % WIDTH] = next_normal();
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_reads_what_is_read_back), cmocka_unit_test(growing_and_copying_change_nothing),
        cmocka_unit_test(a_wrong_arm_is_an_error), cmocka_unit_test(a_wrong_call_is_an_error),
        cmocka_unit_test(each_thread_has_its_own_error)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
