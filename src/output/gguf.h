// The GGUF container, version 3: keys with values, a table of tensors, and their bytes.
#pragma once

#include "base/json.h"
#include "model/product.h"

typedef struct {
    char name[64];
    Module module;  // its `codes` say how it is stored; roles are written one after another
    bool is_vector; // then its values stand for rows
    int head_size;  // if above 0, each head's two halves are interleaved
} GgufTensor;

// `keys` holds strings, booleans, reals, integers that fit 31 bits, and lists of one of those. `tensors` is of
// GgufTensor.
int64_t gguf_size(json_t *keys, const GArray *tensors);
bool gguf_write(const char *path, json_t *keys, const GArray *tensors, GError **error);
