// Latent attention for one token, without expanding the cache. A head's query goes backwards through the expansion of
// its keys, and so meets the latents themselves; the latent that it mixes then goes through that of its values.
#pragma once

#include "cache/packed.h"
#include "pass/engine.h"

typedef struct {
    Weights keys, values; // a group for each head: [latent, plain size] and [value size, latent]
} HeadExpansions;

typedef struct {
    Device *device;
    const ModelConfig *config;
    HeadExpansions *layers; // on the host
    int32_t *starts;        // on the host: one row for each head
    Matrix queries, mixed;  // [heads, what packed_cache_attend has for each]
} Absorption;

// The arena frees it.
Absorption absorption_new(Arena *arena, const Engine *engine);

// Both are [1, heads * query size]. The padding of `out` is left as it is.
void absorption_attend(const Absorption *absorption, PackedCache *cache, int layer, Matrix out, Matrix queries);
