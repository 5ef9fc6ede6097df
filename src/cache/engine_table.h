// The cache types of the serving engines, as data.
#pragma once

#include <stdbool.h>

#include "cache/cells.h"

typedef struct {
    const char *name;
    const char *keys;   // a format's name; NULL if kvcal does not simulate the type
    const char *values; // NULL if it is the keys' format
    bool needs_power_of_two;
    int exact_end_layers; // at each end of a model whose layers all have a cache; they stay in 16 bits
} EngineType;

typedef enum {
    ROTATES_NEVER,
    ROTATES_BY_DEFAULT,
    ROTATES_ON_REQUEST, // which is `_rot` after the type
} EngineRotation;

typedef struct {
    const char *name;
    const EngineType *types; // ends with a NULL name
    bool has_type_per_side;
    bool keeps_sliding_layers; // in 16 bits
    bool codes_latents;        // or else only its casts are simulated for latent attention
    int smallest_head;
    EngineRotation rotation;         // of quantized sides
    int rotation_limits[SIDE_COUNT]; // on the block, unless 0
    const char *query_format;        // of the queries that meet quantized keys, rotated as those are; or NULL
} ServingEngine;

extern const ServingEngine serving_engines[]; // ends with a NULL name

// Both engines that rotate do so only where the head size is a multiple of this.
enum { ENGINE_ROTATION_MIN = 64 };
