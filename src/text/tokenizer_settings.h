// What transformers keeps beside a tokenizer's file.
#pragma once

#include "base/json.h"
#include "hub/names.h"

// tokenizer_config.json, with chat_template.jinja as its chat_template. Either file may be missing.
json_t *tokenizer_settings_read(const char *tokenizer_path, GError **error);

// The text of a token such as "eos_token".
const char *tokenizer_settings_token(json_t *settings, const char *key, const char *fallback);
