// The shape of latent attention. A layer caches one rotary key and one latent for all heads, and expands the latent
// to each head's value and to the start of its key, which the rotary key ends.
#pragma once

#include "model/settings.h"

// All zero for other attention. The configuration has one KV head, and its head size is the rotary key's.
typedef struct {
    int parts;      // the latent's size, in head sizes
    int query_rank; // 0 if one product gives the queries
    int plain_size; // of the start of a head's query and key, which does not turn
    int value_size;
} LatentShape;

// Of the norms of the latent and of the queries' first product, whatever rms_norm_eps is.
#define LATENT_NORM_EPSILON 1e-6f

// Gives the rotary key's size.
int latent_read(LatentShape *shape, Settings settings);
