// The shape of latent attention. A layer caches one rotary key and one latent for all heads, and expands the latent
// to each head's value and to the start of its key, which the rotary key ends.
#pragma once

// All zero for other attention. The configuration has one KV head, and its head size is the rotary key's.
typedef struct {
    int parts;      // the latent's size, in head sizes
    int query_rank; // 0 if one product gives the queries
    int plain_size; // of the start of a head's query and key, which does not turn
    int value_size;
} LatentShape;
