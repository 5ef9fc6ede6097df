// Runs sequences token by token, each through a packed cache. Several step together, and share each read of a weight.
#pragma once

#include "cache/packed.h"
#include "pass/engine.h"
#include "text/samples.h"

typedef struct Decoder Decoder;

// For so many sequences of up to `capacity` tokens. Borrows the engine and the arm.
Decoder *decoder_new_many(Engine *engine, const Arm *arm, int sequences, int64_t capacity, GError **error);
void decoder_free(Decoder *decoder);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Decoder, decoder_free)

// What a decoder of one sequence holds on the device, but for small buffers of one row.
size_t decoder_bytes(const Engine *engine, const Arm *arm, int64_t capacity);

// Starts a sequence for each prompt, which has at least one token. They go through each layer together, and read what
// `evaluate` simulates.
bool decoder_prefill_many(Decoder *decoder, Batch prompts, GError **error);

// Adds a token to each. With resident weights, only the first step after a prefill or a drop may allocate.
bool decoder_step_many(Decoder *decoder, const int32_t *tokens, GError **error);

// Ends a sequence. The last one takes its number, but not its logits.
void decoder_drop(Decoder *decoder, int sequence);

// On the host, [vocabulary]: of the token after those.
const float *decoder_logits_of(const Decoder *decoder, int sequence);

// The same for one sequence.
static inline Decoder *decoder_new(Engine *engine, const Arm *arm, int64_t capacity, GError **error) {
    return decoder_new_many(engine, arm, 1, capacity, error);
}

static inline bool decoder_prefill(Decoder *decoder, const int32_t *tokens, int64_t count, GError **error) {
    return decoder_prefill_many(decoder, (Batch){tokens, (const int64_t[]){0, count}, 1}, error);
}

static inline bool decoder_step(Decoder *decoder, int32_t token, GError **error) {
    return decoder_step_many(decoder, &token, error);
}

static inline const float *decoder_logits(const Decoder *decoder) {
    return decoder_logits_of(decoder, 0);
}

// The first sequence's.
const PackedCache *decoder_cache(const Decoder *decoder);

// What the layers without a cache hold of a sequence, whatever the length.
int64_t decoder_state_bytes(const Decoder *decoder);
