// Where in their text the scored windows lie.
#pragma once

#include "output/results.h"

// From the int64_t index of the token after each window: /scores/span_ends, and `span` in the rows of results.jsonl,
// which must be there.
void results_add_span_ends(Results *results, const GArray *ends);
