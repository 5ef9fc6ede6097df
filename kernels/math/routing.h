// How a router turns one row of logits into chosen experts and their weights.
#pragma once

#include "kernels/math/numbers.h"

enum { EXPERTS_MAX = 4096, EXPERT_GROUPS_MAX = 64 };

// An expert's score is the softmax or the sigmoid of its logit. Those with the highest scores are chosen; of equals,
// the first. Each weighs `scale` times its score.
typedef struct {
    int experts, chosen;
    // If above 0, the experts are cut into equal groups, and only those groups compete whose best scores are highest.
    int groups, chosen_groups;
    bool sigmoid;
    bool renormalized; // the chosen scores are first divided by their sum
    float scale;
} RoutingRule;

// Above 0, and in the order of choice. A NaN comes first, so that it reaches the output.
SHARED_INLINE uint64_t routing_rank(const float *logits, int expert) {
    uint32_t bits = float_to_bits(isnan(logits[expert]) ? INFINITY : logits[expert]);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (uint32_t)(EXPERTS_MAX - expert);
}

// The highest rank under `limit` in one group, or 0.
SHARED_INLINE uint64_t routing_best(const float *logits, int group, int size, uint64_t limit) {
    uint64_t best = 0;
    for (int expert = group * size; expert < (group + 1) * size; expert++) {
        uint64_t rank = routing_rank(logits, expert);
        best = rank > best && rank < limit ? rank : best;
    }
    return best;
}

// A bit for each group that competes.
SHARED_INLINE uint64_t routing_open_groups(RoutingRule rule, const float *logits) {
    uint64_t open = rule.groups ? 0 : 1;
    for (int turn = 0; turn < rule.chosen_groups; turn++) {
        uint64_t best = 0, winner = 0;
        for (int group = 0; group < rule.groups; group++) {
            uint64_t rank = open >> group & 1 ? 0 : routing_best(logits, group, rule.experts / rule.groups, UINT64_MAX);
            winner = rank > best ? (uint64_t)1 << group : winner;
            best = rank > best ? rank : best;
        }
        open |= winner;
    }
    return open;
}

// Fills `choices` in rising order.
SHARED_INLINE void routing_choose(int32_t *choices, RoutingRule rule, const float *logits) {
    int groups = rule.groups ? rule.groups : 1, size = rule.experts / groups;
    uint64_t open = routing_open_groups(rule, logits), last = UINT64_MAX;
    for (int turn = 0; turn < rule.chosen; turn++) {
        uint64_t best = 0;
        for (int group = 0; group < groups; group++) {
            uint64_t rank = open >> group & 1 ? routing_best(logits, group, size, last) : 0;
            best = rank > best ? rank : best;
        }
        last = best;
    }
    for (int expert = 0; expert < rule.experts; expert++)
        if (routing_rank(logits, expert) >= last && open >> expert / size & 1)
            *choices++ = expert;
}

// A score is routing_strength over `sum`.
typedef struct {
    float top, sum;
} RoutingTotal;

SHARED_INLINE float routing_strength(RoutingRule rule, float logit, float top) {
    return rule.sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - top);
}

SHARED_INLINE RoutingTotal routing_total(RoutingRule rule, const float *logits, const int32_t *choices) {
    RoutingTotal total = {logits[choices[0]], rule.sigmoid && !rule.renormalized ? 1.0f : 0.0f};
    for (int i = 1; i < rule.chosen; i++)
        total.top = fmaxf(total.top, logits[choices[i]]);
    int count = rule.renormalized ? rule.chosen : rule.sigmoid ? 0 : rule.experts;
    for (int i = 0; i < count; i++)
        total.sum += routing_strength(rule, logits[rule.renormalized ? choices[i] : i], total.top);
    return total;
}

SHARED_INLINE float routing_weight(RoutingRule rule, RoutingTotal total, float logit) {
    return rule.scale * routing_strength(rule, logit, total.top) / total.sum;
}

// `choices` and `weights` are [chosen].
SHARED_INLINE void routing_apply(int32_t *choices, float *weights, RoutingRule rule, const float *logits) {
    routing_choose(choices, rule, logits);
    RoutingTotal total = routing_total(rule, logits, choices);
    for (int i = 0; i < rule.chosen; i++)
        weights[i] = routing_weight(rule, total, logits[choices[i]]);
}

// Choices have no gradient. That of weight i is given[places[i]], or zero if its place is negative. `out` has `cols`
// values, and zeros after the experts'.
SHARED_INLINE void routing_backward(float *out, int cols, RoutingRule rule, const float *logits, const int32_t *choices,
                                    const int32_t *places, const float *given) {
    RoutingTotal total = routing_total(rule, logits, choices);
    float mean = 0;
    for (int i = 0; i < rule.chosen && (rule.renormalized || !rule.sigmoid); i++)
        mean += places[i] < 0 ? 0 : given[places[i]] * routing_weight(rule, total, logits[choices[i]]) / rule.scale;
    bool all_share = !rule.renormalized && !rule.sigmoid;
    for (int col = 0; col < cols; col++)
        out[col] = all_share && col < rule.experts ? -mean * routing_weight(rule, total, logits[col]) : 0;
    for (int i = 0; i < rule.chosen; i++) {
        float logit = logits[choices[i]], own = places[i] < 0 ? 0 : given[places[i]];
        float log_slope = rule.sigmoid ? routing_strength(rule, -logit, 0) : 1;
        out[choices[i]] = (own - mean) * routing_weight(rule, total, logit) * log_slope;
    }
}
