// Flags that pick layers or heads, as in 0,4-7. A NULL text picks all.
#pragma once

#include "model/config.h"

bool choices_read(bool *chosen, const char *flag, const char *text, int count, GError **error);

// For --layers, where each range must have a layer with a KV cache.
bool choices_read_cached_layers(bool *chosen, const char *text, const ModelConfig *config, GError **error);
