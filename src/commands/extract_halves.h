// `extract` on an encoder-decoder. Its stacks are those of the Readings, in their order.
#pragma once

#include "commands/extraction.h"

bool extract_halves_choose(GArray *stacks, const Run *run, GError **error);

// Collective.
bool extract_halves_walk(Extraction *extraction, GError **error);
