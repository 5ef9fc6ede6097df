// Finds a checkpoint's tensors by name and shape. It keeps the first error, and does nothing after it.
#pragma once

#include "model/model.h"

typedef struct {
    const Checkpoint *checkpoint;
    const ModelConfig *config;
    const char *prefix;
    GError **error;
} Binder;

// Takes over `shape`.
Matrix binder_find(Binder binder, const char *name, const char *suffix, json_t *shape);

// Does nothing if `name` is NULL.
void binder_add_module(Binder binder, Product *product, const char *name, int64_t rows, int64_t cols, bool with_bias);
