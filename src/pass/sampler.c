#include "pass/sampler.h"

#include "base/random.h"

struct Sampler {
    Sampling sampling;
    int vocabulary;
    float largest[]; // a heap of top_k logits, the least first
};

Sampler *sampler_new(Sampling sampling, int vocabulary) {
    sampling.top_k = sampling.top_k < vocabulary ? sampling.top_k : 0;
    Sampler *sampler = g_malloc(sizeof *sampler + sampling.top_k * sizeof(float));
    *sampler = (Sampler){sampling, vocabulary};
    return sampler;
}

void sampler_free(Sampler *sampler) {
    g_free(sampler);
}

static void replace_least(float *heap, int count, float value) {
    int place = 0;
    for (int child = 1; child < count; place = child, child = 2 * child + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= value)
            break;
        heap[place] = heap[child];
    }
    heap[place] = value;
}

static float least_allowed(Sampler *sampler, const float *logits) {
    int count = sampler->sampling.top_k;
    for (int i = 0; i < count; i++)
        sampler->largest[i] = -INFINITY;
    for (int token = 0; count && token < sampler->vocabulary; token++)
        if (logits[token] > sampler->largest[0])
            replace_least(sampler->largest, count, logits[token]);
    return count ? sampler->largest[0] : -INFINITY;
}

// The largest logit after Gumbel noise is a draw from their softmax.
int32_t sampler_draw(Sampler *sampler, const float *logits, int prompt, int64_t position) {
    double temperature = sampler->sampling.temperature, highest = -INFINITY;
    uint64_t key = random_key(random_key(random_key(sampler->sampling.seed, DRAWS_TOKEN), prompt), position);
    float least = temperature > 0 ? least_allowed(sampler, logits) : -INFINITY;
    int32_t best = 0;
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        if (!isfinite(logits[token]))
            return -1;
        if (logits[token] < least)
            continue;
        double score = logits[token];
        if (temperature > 0) {
            // The noise is under log 2 for each leading one of its bits, and one more: most tokens need no logarithm.
            uint64_t bits = random_key(key, token);
            if (score + temperature * M_LN2 * (__builtin_clzll(~bits | 1) + 1) < highest)
                continue;
            score -= temperature * log(-log(random_uniform(bits)));
        }
        if (score > highest) {
            highest = score;
            best = token;
        }
    }
    return best;
}
