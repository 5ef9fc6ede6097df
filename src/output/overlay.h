// An overlay: a model folder of links to a checkpoint's files, with fp8 scales for the KV cache in one more shard.
#pragma once

#include "base/json.h"
#include "model/config.h"

typedef struct {
    const char *model_folder;
    const ModelConfig *config;
    const json_t *layers; // as in the summary's fp8_scales
    bool by_head;
    const json_t *record; // of what it is for; it is stored with it
} Overlay;

// Nothing in the model's folder changes. `path` must be new, empty or an earlier overlay; one with another record is
// replaced only with `force`.
bool overlay_write(const char *path, Overlay overlay, bool force, GError **error);
