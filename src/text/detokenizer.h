// Turns the texts of tokens back into text. It borrows from the JSON it was read from.
#pragma once

#include "base/json.h"

typedef struct Detokenizer Detokenizer;

Detokenizer *detokenizer_read(json_t *root, GError **error);
void detokenizer_free(Detokenizer *decoder);

// `tokens` holds GString.
GString *detokenizer_apply(const Detokenizer *decoder, GPtrArray *tokens);
