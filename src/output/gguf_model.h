// A model as llama.cpp reads it from a GGUF file.
#pragma once

#include "model/rounded_model.h"
#include "text/tokenizer.h"

// The keys that all formats share. Fails with the reason if llama.cpp would not run this model as kvcal does.
json_t *gguf_model_keys(const ModelConfig *config, const Tokenizer *tokenizer, const char *name, GError **error);

// The size is known before the model is encoded.
int64_t gguf_model_size(const RoundedModel *rounded, json_t *keys);
bool gguf_model_write(const char *path, const RoundedModel *rounded, json_t *keys, GError **error);
