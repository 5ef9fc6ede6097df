// Tokens that are cut out of the text before the model sees it, such as <|endoftext|>.
#pragma once

#include "text/normalizer.h"
#include "text/vocabulary.h"

typedef struct AddedTokens AddedTokens;

AddedTokens *added_tokens_read(json_t *root, const Vocabulary *vocabulary, const Normalizer *normalizer,
                               GError **error);
void added_tokens_free(AddedTokens *added);

// NULL data if `id` is not an added token.
Span added_tokens_text(const AddedTokens *added, int32_t id);

// As the file lists it, or NULL.
json_t *added_tokens_entry(const AddedTokens *added, int32_t id);

// A walk over one text. Set the first two fields and zero the rest.
typedef struct {
    Span text;
    bool normalized; // each token is looked for either in raw or in normalized text
    size_t done, searched, space_end;
} AddedTokenScan;

// Gives the plain text up to the next added token, perhaps empty, and that token or NO_TOKEN. False at the end.
bool added_tokens_next(const AddedTokens *added, Matcher *matcher, AddedTokenScan *scan, Span *plain, int32_t *id);
