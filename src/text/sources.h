// The texts that a list names, and their tokens.
#pragma once

#include "text/tokenizer.h"

// A text, or ids alone.
typedef struct {
    char *name;
    GString *text;
    GArray *ids;
} Source;

// Both give an array of Source. A NULL list gives an empty one.
GPtrArray *sources_read(const char *list, GError **error);
GPtrArray *sources_read_ids(const char *path, GError **error);

// With the tokenizer's template, so with BOS where it adds one. Rendered chat that has its own gets no second.
GArray *text_encode(const Tokenizer *tokenizer, const char *text, size_t size, GError **error);
bool source_encode(Source *source, const Tokenizer *tokenizer, GError **error);

// Of an encoded source: its tokens without those that the template puts after the text.
int64_t source_length(const Source *source, const Tokenizer *tokenizer);

// Equal shares from the starts of the sources, as far as each has them, and `wanted` tokens in all.
GArray *sources_join_starts(const GPtrArray *sources, const Tokenizer *tokenizer, int64_t wanted, GError **error);

// The share of the source `index` among `count`, of `total` things.
static inline int64_t source_share(int64_t total, guint index, guint count) {
    return (total + count - 1 - index) / count;
}

// What results call the list's texts: their paths from the folder that holds them all. NULL unless there are several.
GStrv sources_titles(const char *list);
