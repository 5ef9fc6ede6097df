// A job's model files and tokens, found and checked by one rank.
#pragma once

#include "commands/splits.h"
#include "hub/hub.h"
#include "model/config.h"

typedef struct {
    HubModel model;
    ModelConfig config;
    Samples sets[SET_COUNT];
    Tokenizer *tokenizer; // on rank 0, if there is one
    char *text;           // for extract: its tokens decoded, if there is a tokenizer
} Inputs;

Inputs inputs_new(void);
void inputs_clear(Inputs *inputs);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Inputs, inputs_clear)

// These pin hub names in `options` to their commits, so that all files come from one, and the saved job names it.
bool inputs_fetch(HubModel *files, char **name, HubParts parts, GError **error);
Tokenizer *inputs_open_tokenizer(Options *options, GError **error);

// Ids alone need a tokenizer only to know whether windows start with BOS, and may be given for lack of one. Then this
// succeeds with NULL.
bool inputs_open_needed_tokenizer(Tokenizer **tokenizer, Options *options, GError **error);

// `tokens` is of int32_t.
bool inputs_check_vocabulary(const GArray *tokens, const ModelConfig *config, GError **error);

// All but the weights, so that a mistake shows before a long download.
bool inputs_read(Inputs *inputs, Options *options, GError **error);

// The first also downloads it.
bool inputs_fetch_config(Inputs *inputs, Options *options, GError **error);
bool inputs_read_config(Inputs *inputs, const Options *options, GError **error);

// The model's name without its commit.
char *inputs_model_title(const Inputs *inputs, const Options *options);
