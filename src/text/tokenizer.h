// A Hugging Face tokenizer.json, a SentencePiece .model or a .tiktoken file.
// Encoding and decoding leave the tokenizer unchanged.
#pragma once

#include <stdint.h>

#include "text/tokenizer_file.h"

typedef struct Tokenizer Tokenizer;

Tokenizer *tokenizer_open(const char *path, GError **error);
void tokenizer_close(Tokenizer *tokenizer);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Tokenizer, tokenizer_close)

// The int32_t ids of valid UTF-8. `with_template` adds what the post-processor adds, such as BOS.
GArray *tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t size, bool with_template, GError **error);

// Valid UTF-8, special tokens included.
GString *tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count);

// The token that the template puts first, or -1.
int32_t tokenizer_bos(const Tokenizer *tokenizer);

// For an export: the file, and a token as it is written there. An id that no token has gives NULL for both.
const char *tokenizer_path(const Tokenizer *tokenizer);
const TokenizerFile *tokenizer_content(const Tokenizer *tokenizer);
Span tokenizer_token(const Tokenizer *tokenizer, int32_t id);
json_t *tokenizer_added_token(const Tokenizer *tokenizer, int32_t id);

// How many tokens the template puts after the text.
int tokenizer_suffix_length(const Tokenizer *tokenizer);
