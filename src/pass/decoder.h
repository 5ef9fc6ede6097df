// Runs one sequence token by token, through a packed cache.
#pragma once

#include "cache/packed.h"
#include "pass/engine.h"

typedef struct Decoder Decoder;

// For up to `capacity` tokens. Borrows the engine and the arm.
Decoder *decoder_new(Engine *engine, const Arm *arm, int64_t capacity, GError **error);
void decoder_free(Decoder *decoder);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Decoder, decoder_free)

// Starts a sequence with at least one token. They go through each layer together, and read what `evaluate` simulates.
bool decoder_prefill(Decoder *decoder, const int32_t *tokens, int64_t count, GError **error);

// Adds a token to it. With resident weights, only the first step may allocate.
bool decoder_step(Decoder *decoder, int32_t token, GError **error);

// On the host, [vocabulary]: of the token after those.
const float *decoder_logits(const Decoder *decoder);

const PackedCache *decoder_cache(const Decoder *decoder);

// What the layers without a cache hold, whatever the length.
int64_t decoder_state_bytes(const Decoder *decoder);
