// An arm: a whole cache set-up, with a format for every cell of one model.
#pragma once

#include "cache/cells.h"
#include "cache/fitted.h"
#include "cache/format_name.h"
#include "kernels/math/packed.h"

enum { SPARED_MAX = 1 << 24 };

// The tokens that stay in f16.
typedef struct {
    int sinks;  // the first ones
    int recent; // each query's last ones
} Spared;

typedef struct {
    char *name;
    const ModelConfig *config; // borrowed
    Format *formats;           // [cell]
    GBytes *tables;            // [cell], if some format is fitted
    float *scales; // [side_number][SCALES_MAX], once they are fitted. A side that needs them has one format.
    Spared spared;
    Format query_format; // what its engine rounds queries to before they meet the keys
    char *setting;       // the name of the engine's setting that it stands for, or NULL
    char *obstacle;      // why its engine cannot hold this model so, or NULL
} Arm;

Arm *arm_uniform(const char *name, const ModelConfig *config, Format keys, Format values);
Arm *arm_reference(const ModelConfig *config);
void arm_free(Arm *arm);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Arm, arm_free)

// An empty list that owns its arms.
GPtrArray *arm_list_new(void);

// Of the heads of a layer's side.
int arm_count_kind(const Arm *arm, int layer, Side side, FormatKind kind);

static inline bool arm_is_exact(const Arm *arm, int layer, Side side) {
    return arm_count_kind(arm, layer, side, FORMAT_EXACT) == side_heads(arm->config, side);
}

bool arm_needs_scales(const Arm *arm);

// The first layer that it changes, or the number of layers.
int arm_first_layer(const Arm *arm);

// Why the model cannot have this arm, or NULL if it can.
char *arm_obstacle(const Arm *arm);

PackedShape layer_shape(const ModelConfig *config, int layer, Spared spared, int64_t capacity);

// The buffer that a cell needs for one sequence of up to that length. `ref` counts as 16 bits.
int64_t cell_bytes(const ModelConfig *config, int cell, Format format, Spared spared, int64_t length);

// The values that the whole cache holds of it.
int64_t cache_values(const ModelConfig *config, int64_t length);

int64_t arm_bytes(const Arm *arm, int64_t length);
int64_t arm_fixed_bytes(const Arm *arm);
double arm_bits(const Arm *arm, int64_t length);
