// The serving engines, as data: their cache types, how those combine, and the flags that ask for them.
#pragma once

#include "cache/cells.h"

// Whether a search for an engine's best settings tries a type.
typedef enum {
    OFFER_NEVER,   // it is another's alias, or a GPU or CPU has no kernel for it
    OFFER_DEFAULT, // 16 bits, from no flag at all; it cannot be mixed with another
    OFFER_STOCK,
    OFFER_USUAL, // stock, and the 8-bit type that people try first
    OFFER_BUILD, // it needs the engine's build flag
} TypeOffer;

typedef struct {
    const char *name;
    const char *keys;   // a format's name; NULL if kvcal does not simulate the type
    const char *values; // NULL if it is the keys' format
    TypeOffer offer;
    const char *unscaled;     // the flag's value, if this type is that one with scales in the checkpoint
    const char *query_format; // in place of the engine's
    const char *note;         // for whoever picks it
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
    bool has_bands;            // a side's first and last layers may each have another type
    bool has_wide_heads;       // any head may have the usual type instead
    bool keeps_sliding_layers; // in 16 bits
    bool codes_latents;        // or else only its casts are simulated for latent attention
    int smallest_head;
    EngineRotation rotation;         // of quantized sides
    int rotation_limits[SIDE_COUNT]; // on the block, unless 0
    const char *query_format;        // of the queries that meet quantized keys, rotated as those are; or NULL

    const char *first_flags;
    const char *type_flags[SIDE_COUNT]; // each is followed at once by a type
    const char *rotation_flags[SIDE_COUNT];
    const char *skip_flag;  // if any layers may stay in 16 bits
    const char *build_flag; // if sides that differ need one, as do types with OFFER_BUILD

    // For fp8 scales in a checkpoint.
    const char *const *scaled_families; // the model types whose loaders read them
    bool has_head_scales;
    const char *serve_command;    // before a model's folder
    const char *unscaled_symptom; // how to tell that it has not read them
} ServingEngine;

extern const ServingEngine serving_engines[]; // ends with a NULL name

// Both engines that rotate do so only where the head size is a multiple of this.
enum { ENGINE_ROTATION_MIN = 64 };

// A predicted KL's bound is this many times as high: it has no interval, and recall text can cost twice what the fitted
// mix does.
enum { PREDICTION_MARGIN = 2 };

const ServingEngine *engine_find(const char *name, GError **error);

const EngineType *engine_usual_type(const ServingEngine *engine);

bool engine_reads_scales(const ServingEngine *engine, const ModelConfig *config);
