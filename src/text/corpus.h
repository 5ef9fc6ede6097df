// Text and token ids from where the user points.
#pragma once

#include <stdint.h>

#include "base/error.h"

// False for the names that corpus_read does not take as paths.
bool corpus_is_path(const char *source);
bool corpus_is_wikitext(const char *source);

// `source` is a file, "builtin" or "wikitext-2:SPLIT". Gives UTF-8 with LF line ends and no byte-order mark.
// Of JSON Lines, it gives the `text` fields, each ending in a line end.
GString *corpus_read(const char *source, GError **error);

// Strings: the lines that are not blank, or the `text` fields of JSON Lines.
GPtrArray *corpus_read_records(const char *source, GError **error);

// As scripts join the rows of a hub data set: blank lines go, and a space goes between the others.
void corpus_join_rows(GString *text);

// A file of whitespace-separated ids or a JSON list of them, as int32_t.
GArray *corpus_read_ids(const char *path, GError **error);
