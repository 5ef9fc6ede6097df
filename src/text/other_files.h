// Vocabularies that are not a tokenizer.json, read as the tokenizer.json that would give the same ids.
#pragma once

#include "text/tokenizer_file.h"

// Both fill a file from tokenizer_file_new.

// A SentencePiece BPE model. `settings` is the tokenizer_config.json beside it, or NULL.
bool sentencepiece_read(TokenizerFile *file, json_t *settings, GError **error);

// Lines of a token in Base64 and its rank. The word pattern and the special tokens follow from `encoding`.
bool tiktoken_read(TokenizerFile *file, const char *encoding, GError **error);

// For both: each way to join two of these tokens into a third is a merge, with the third's rank. `ranks` is by id, and
// 0 for a token that takes no part.
bool merges_derive(TokenizerFile *file, const uint32_t *ranks, GError **error);

// For both. The token has this id, even if the vocabulary has another text there.
void added_token_append(TokenizerFile *file, Span text, int32_t id, json_t *flags);
