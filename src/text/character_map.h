// The Precompiled normalizer: SentencePiece's table of replacements, applied as the `tokenizers` library applies it.
#pragma once

#include "text/pattern.h"

typedef struct CharacterMap CharacterMap;

CharacterMap *character_map_read(const char *base64, GError **error);
void character_map_free(CharacterMap *map);

void character_map_apply(GString *out, const CharacterMap *map, Matcher *matcher, Span text);
