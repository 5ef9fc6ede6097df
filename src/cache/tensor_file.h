// A safetensors file of f32 tensors, built in memory.
#pragma once

#include "base/json.h"
#include "base/matrix.h"

typedef struct {
    json_t *header;
    GString *data;
} TensorFile;

TensorFile tensor_file_new(void);

// `values` is dense; one row is stored as a vector. A name that the file has already is left as it is.
void tensor_file_add(TensorFile *file, const char *name, Matrix values);

// Frees the builder.
GBytes *tensor_file_finish(TensorFile *file);
