// A format gives each of a model's matrices a type, as llama-quantize does for the format of that name.
#pragma once

#include "model/config.h"

typedef struct {
    const char *name;
    WeightType type;    // of most matrices
    bool favours_some;  // layers' values and down projections have Q6_K
    int gguf_file_type; // -1 if llama.cpp has no such format
} WeightFormat;

// F32 is the first. A NULL name ends them.
extern const WeightFormat weight_formats[];

// Of pointers to those, from comma-separated names in any case. F32 comes first, named or not.
GPtrArray *weight_formats_parse(const char *names, GError **error);

typedef enum {
    ROLE_OTHER,
    ROLE_HEAD, // also an embedding that serves as the head
    ROLE_KEY,
    ROLE_VALUE, // also together with queries and keys
    ROLE_ATTENTION_OUT,
    ROLE_DOWN,
    ROLE_ROUTER,
} MatrixRole;

WeightType weight_format_choose(const WeightFormat *format, const ModelConfig *config, MatrixRole role, int layer,
                                int64_t inputs);
