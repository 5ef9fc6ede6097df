// Continues many prompts. They step together, so that each weight is read once for a token of all of them.
#pragma once

#include "cache/arm.h"
#include "pass/engine.h"
#include "pass/sampler.h"

typedef struct {
    const int32_t *prompt;
    int64_t length;
    int number; // of the prompt, for the sampler
    int max_tokens;
    Sampling sampling;
} Continuation;

// The last token is drawn but not fed.
static inline int64_t continuation_positions(const Continuation *wanted) {
    return wanted->length + wanted->max_tokens - 1;
}

// Fills [count][stride]. A continuation stops before a token that ends a text, and -1 fills the rest of its row.
bool continuations_draw(int32_t *tokens, int stride, Engine *engine, const Arm *arm, const Continuation *wanted,
                        int count, GError **error);
