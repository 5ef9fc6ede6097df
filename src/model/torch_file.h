// What torch.save has written since PyTorch 1.6: a zip archive of one pickle and the tensors' storages.
#pragma once

#include "base/json.h"

// Both are keyed by the path through the nested containers, such as "model.layers.0.weight".
typedef struct {
    // As in a safetensors header, with offsets from the file's start. A tensor that cannot be read in place as dense
    // rows also has "strides", in bytes.
    json_t *tensors;
    json_t *values; // numbers, strings and booleans; null for None, long strings and what JSON cannot hold
} TorchFile;

// Clear the file even after a failure. Errors leave it to the caller to name the path.
bool torch_file_read(TorchFile *file, GBytes *bytes, GError **error);
void torch_file_clear(TorchFile *file);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(TorchFile, torch_file_clear)

// A dense copy of a tensor that has strides.
GBytes *torch_file_gather(GBytes *bytes, json_t *tensor);
