// Routing rules against values worked out by hand, and their gradients against finite differences.
#include "kernels/math/routing.h"

#include "tests/unit/unit.h"

enum { EXPERTS = 6 };

static void assert_routes(RoutingRule rule, const float *logits, const int32_t *choices, const float *weights) {
    int32_t found[EXPERTS] = {0};
    float found_weights[EXPERTS] = {0};
    routing_apply(found, found_weights, rule, logits);
    assert_memory_equal(found, choices, rule.chosen * sizeof *found);
    for (int i = 0; i < rule.chosen; i++)
        assert_true(fabsf(found_weights[i] - weights[i]) < 1e-6f * weights[i]);
}

TEST(groups_compete_by_their_best_expert) {
    // The softmax is these numbers over 30. The first group has the best expert, and the second the largest sum.
    const float logits[] = {logf(1), logf(9), logf(7), logf(6), logf(2), logf(5)};
    assert_routes((RoutingRule){EXPERTS, 2, .scale = 1}, logits, (int32_t[]){1, 2}, (float[]){9 / 30.f, 7 / 30.f});
    assert_routes((RoutingRule){EXPERTS, 2, 3, 1, .scale = 30}, logits, (int32_t[]){0, 1}, (float[]){1, 9});
    assert_routes((RoutingRule){EXPERTS, 4, 3, 2, .renormalized = true, .scale = 23}, logits, (int32_t[]){0, 1, 2, 3},
                  (float[]){1, 9, 7, 6});
    assert_routes((RoutingRule){EXPERTS, 2, .sigmoid = true, .scale = 1}, logits, (int32_t[]){1, 2},
                  (float[]){9 / 10.f, 7 / 8.f});
}

TEST(equals_and_extremes_get_valid_choices) {
    RoutingRule rule = {EXPERTS, 2, .renormalized = true, .scale = 1};
    assert_routes(rule, (float[]){-3, -2, -2, -2, -9, -2}, (int32_t[]){1, 2}, (float[]){0.5f, 0.5f});
    assert_routes(rule, (float[]){-INFINITY, 0, 3e38f, -3e38f, 3e38f, 0}, (int32_t[]){2, 4}, (float[]){0.5f, 0.5f});
    // Whatever its sign, a NaN is chosen, so that it reaches the output.
    for (int sign = -1; sign <= 1; sign += 2) {
        int32_t choices[2] = {-1, -1};
        float weights[2] = {0};
        routing_apply(choices, weights, rule, (float[]){1, 2, 3, copysignf(NAN, (float)sign), 0, 0});
        assert_memory_equal(choices, ((int32_t[]){2, 3}), sizeof choices);
        assert_true(isnan(weights[0]) && isnan(weights[1]));
    }
}

TEST(gradients_equal_finite_differences) {
    const float given[] = {0.7f, -1.3f}, step = 0.01f;
    const int32_t places[] = {1, -1, 0};
    for (int kind = 0; kind < 8; kind++) {
        RoutingRule rule = {EXPERTS, 3, kind & 4 ? 3 : 0, kind & 4 ? 2 : 0, kind & 1, kind & 2, 2.5f};
        float logits[] = {0.3f, -1, 1.4f, 0.9f, -0.2f, 0.6f}, weights[3] = {0}, gradient[8];
        int32_t choices[3] = {0};
        routing_apply(choices, weights, rule, logits);
        routing_backward(gradient, 8, rule, logits, choices, places, given);
        assert_true(gradient[6] == 0 && gradient[7] == 0);
        for (int expert = 0; expert < EXPERTS; expert++) {
            float slope = 0, logit = logits[expert];
            for (int side = -1; side <= 1; side += 2) {
                logits[expert] = logit + (float)side * step;
                routing_apply(choices, weights, rule, logits);
                slope += (float)side * (weights[0] * given[1] + weights[2] * given[0]) / (2 * step);
            }
            logits[expert] = logit;
            assert_true(fabsf(slope - gradient[expert]) < 1e-4f);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(groups_compete_by_their_best_expert),
                                       cmocka_unit_test(equals_and_extremes_get_valid_choices),
                                       cmocka_unit_test(gradients_equal_finite_differences)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
