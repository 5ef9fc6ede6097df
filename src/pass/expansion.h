// Between what latent attention caches and the keys and values of every head, which the attention op reads. That op
// has one size for a head, so values and what is mixed from them are padded with zeros to the keys' size.
#pragma once

#include "pass/engine.h"

typedef struct {
    Device *device;
    const ModelConfig *config;
    Matrix keys, values, recent_keys, recent_values; // [rows, heads * query size]
    Matrix product;                                  // [chunk rows, heads * (plain size + value size)]
    const int32_t *token_rows;                       // [chunk rows * heads]: each number over the heads
    float *zeros;                                    // [query size]
} Expansion;

// The arena frees it. Only an arm that rounds, and has a recent window, needs the second call.
Expansion expansion_new(Arena *arena, const Engine *engine, int64_t rows, int64_t chunk_rows);
void expansion_add_recent(Expansion *expansion, Arena *arena);

// The call's cached keys are rotary keys and its values latents; afterwards they are those of every head.
void expansion_apply(const Expansion *expansion, Attention *call, const Linear *weights);

// From the gradients of every head's keys and values to those of the rotary keys and the latents.
void expansion_backward(const Expansion *expansion, const AttentionGradients *cached,
                        const AttentionGradients *of_heads, const Linear *weights);

// Between [rows, heads * value size] and [rows, heads * query size], both without gaps between their rows.
void expansion_pad(const Expansion *expansion, Matrix padded, Matrix values);
void expansion_unpad(const Expansion *expansion, Matrix values, Matrix padded);
