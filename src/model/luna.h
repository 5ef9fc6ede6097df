// LUNA's checkpoint is one file of torch.save with no config.json: the tensors' shapes say what the model is.
#pragma once

#include "base/json.h"

#define LUNA_TOKENIZER "EleutherAI/pythia-160m"

// What a config.json would hold, with the training's `step` and `tokens_seen` if the file has them.
json_t *luna_settings_read(const char *path, GError **error);
