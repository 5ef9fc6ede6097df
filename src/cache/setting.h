// A setting: what a serving engine's flags ask of its cache.
#pragma once

#include "cache/arm.h"
#include "cache/engine_table.h"

// Layers at one end of the model, counted with those that have no cache.
typedef struct {
    const EngineType *type;
    int layers;
} Band;

typedef struct {
    const EngineType *type;
    bool rotation_requested;
    Band first, last; // where they overlap, the last holds
} SideSetting;

typedef struct {
    const ServingEngine *engine;
    SideSetting sides[SIDE_COUNT];
    // Borrowed: the layers that stay in 16 bits; or, for an engine with wide heads, those heads' key cells.
    const int *raised;
    int raised_count;
} Setting;

// One type for both sides, rotated where that can be requested.
Setting setting_uniform(const ServingEngine *engine, const EngineType *type, const ModelConfig *config);

// What the engine cannot do with this model becomes the arm's obstacle.
Arm *setting_arm(const Setting *setting, const ModelConfig *config);

// As engine_arm_parse reads it; wide heads are only counted.
char *setting_name(const Setting *setting);

// Empty if the engine needs none.
char *setting_flags(const Setting *setting);

bool setting_needs_build(const Setting *setting);

// Engines hold the rotary key and the latent of latent attention as one vector.
static inline bool engine_has_type_per_side(const ServingEngine *engine, const ModelConfig *config) {
    return engine->has_type_per_side && !config_has_latent(config);
}

bool engine_can_request_rotation(const ServingEngine *engine, const EngineType *type);

// The arm of setting_uniform; NULL if the type is not offered, or if the model cannot have it. `obstacle`, unless it is
// NULL, keeps the first reason for the latter.
Arm *engine_offered_arm(const ServingEngine *engine, const EngineType *type, const ModelConfig *config,
                        char **obstacle);
