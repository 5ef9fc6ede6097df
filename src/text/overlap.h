// Whether tokens repeat those of some samples, judged by their runs of 32 tokens.
#pragma once

#include "text/samples.h"

// How often each run occurs.
GHashTable *overlap_runs(const Samples *samples);
void overlap_add_runs(GHashTable *runs, const int32_t *ids, int64_t length);

// Whether more than half of `ids` is among the runs.
bool overlap_is_copy(GHashTable *runs, const int32_t *ids, int64_t length);

// That, or more than a tenth is in runs that occur once. What occurs often, such as a system prompt, is the texts' form
// and no passage of one.
bool overlap_shares_passage(GHashTable *runs, const int32_t *ids, int64_t length);
bool overlap_in_samples(GHashTable *runs, const Samples *samples);

// A few of a sample's runs as a short text, by which it is known later without its tokens.
char *overlap_marks(const int32_t *ids, int64_t length);
bool overlap_shares_marks(GHashTable *runs, const char *marks);
