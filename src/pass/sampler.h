// Draws tokens from logits. A draw's random numbers follow from the seed, the prompt's number, the position and the
// token, so models with nearly the same logits nearly always draw the same token.
#pragma once

#include <glib.h>
#include <stdint.h>

typedef struct {
    double temperature; // 0 takes the likeliest token
    int top_k;          // only so many of the likeliest, and their ties; 0 for all
    int seed;
} Sampling;

typedef struct Sampler Sampler;

Sampler *sampler_new(Sampling sampling, int vocabulary);
void sampler_free(Sampler *sampler);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Sampler, sampler_free)

// -1 if a logit is not finite.
int32_t sampler_draw(Sampler *sampler, const float *logits, int prompt, int64_t position);
