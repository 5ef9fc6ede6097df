// What `weights` needs beside the model and its windows. Rank 0 reads it, and shares what tasks use.
#pragma once

#include "commands/run.h"
#include "pass/continuation.h"

typedef struct {
    Samples prompts;   // then the checks'
    json_t *gguf_keys; // NULL if no files are written
    // On rank 0 only.
    Tokenizer *tokenizer;
    GStrv prompt_texts;
} WeightInputs;

// Rank 0 only, as part of a job's `prepare`.
bool weight_inputs_read(WeightInputs *inputs, const Run *run, Results *results, GString *state, GError **error);

// Collective.
void weight_inputs_share(WeightInputs *inputs);

void weight_inputs_clear(WeightInputs *inputs);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(WeightInputs, weight_inputs_clear)

// How far a prompt is continued, and how.
Continuation weight_inputs_continuation(const WeightInputs *inputs, const Options *options, int64_t prompt);
