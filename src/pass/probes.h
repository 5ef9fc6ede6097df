// Short passes with an exact cache that show what the arithmetic itself does to the logits.
#pragma once

#include "pass/scoring.h"

// The mean KL from f32 arithmetic to the engine's. Not finite if the engine overflows.
bool probe_rounding(double *mean_kl, Engine *engine, Window window, GError **error);

// What that takes of the device, beside the engine's weights.
size_t probe_rounding_bytes(const Engine *engine, Window window);

// From a pass that takes all rows at once, in every layer, to the usual one in chunks of `chunk_rows`.
bool probe_chunking(Distance *distance, Engine *engine, Window window, int64_t chunk_rows, GError **error);
