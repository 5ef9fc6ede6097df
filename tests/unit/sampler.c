#include "pass/sampler.h"
#include "tests/unit/unit.h"

enum { TOKENS = 6, DRAWS = 40000 };

static const float logits[TOKENS] = {0.5f, -3, 2, 1, 0.5f, -0.5f};

static void assert_draws_softmax(Sampling sampling, float least) {
    g_autoptr(Sampler) sampler = sampler_new(sampling, TOKENS);
    double counts[TOKENS] = {0}, weights[TOKENS], sum = 0;
    for (int draw = 0; draw < DRAWS; draw++)
        counts[sampler_draw(sampler, logits, draw % 7, draw / 7)]++;
    for (int token = 0; token < TOKENS; token++)
        sum += weights[token] = logits[token] < least ? 0 : exp(logits[token] / sampling.temperature);
    for (int token = 0; token < TOKENS; token++) {
        double expected = DRAWS * weights[token] / sum;
        assert_true(fabs(counts[token] - expected) <= 4 * sqrt(expected));
    }
}

TEST(draws_follow_the_softmax_of_the_likeliest_and_their_ties) {
    assert_draws_softmax((Sampling){.temperature = 1}, -INFINITY);
    assert_draws_softmax((Sampling){.temperature = 2.5, .top_k = 99, .seed = 1}, -INFINITY);
    assert_draws_softmax((Sampling){.temperature = 0.7, .top_k = 2}, 1);
    assert_draws_softmax((Sampling){.temperature = 0.7, .top_k = 3}, 0.5f);
}

TEST(no_temperature_is_greedy_and_a_nan_is_reported) {
    g_autoptr(Sampler) sampler = sampler_new((Sampling){0}, TOKENS);
    assert_int_equal(sampler_draw(sampler, logits, 0, 0), 2);
    assert_true(sampler_draw(sampler, (float[TOKENS]){9, NAN}, 0, 0) < 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(draws_follow_the_softmax_of_the_likeliest_and_their_ties),
                                       cmocka_unit_test(no_temperature_is_greedy_and_a_nan_is_reported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
