// A tokenizer as the keys of a GGUF file. llama.cpp has a fixed set of ways to cut words, and a file names one.
#pragma once

#include "model/config.h"
#include "text/tokenizer.h"

// Fails with the reason if llama.cpp has no such tokenizer.
bool gguf_tokenizer_add(json_t *keys, const Tokenizer *tokenizer, const ModelConfig *config, GError **error);
