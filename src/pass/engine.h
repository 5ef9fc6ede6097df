// A model on a device, in one type of operands. Weights are loaded as passes ask for them; see slots.h.
#pragma once

#include "cache/transform.h"
#include "model/model.h"

typedef struct {
    Norm norm, post_norm; // the second may have no weight
    Linear in, out;
} BranchWeights;

// The router is f32; the others have a group for each expert.
typedef struct {
    Linear router, in, out;
} BankWeights;

// Of what an MLP projects to. bf16 has too few digits to be rounded both before and after the activation.
static inline NumberType hidden_type(NumberType operands) {
    return operands == TYPE_BF16 ? TYPE_F32 : operands;
}

typedef struct {
    int index;
    BranchWeights branches[BRANCH_COUNT];
    BankWeights banks[BANK_COUNT];
    const float *query_norm, *key_norm;
    Linear query_up, expansion; // of latent attention
    DeltaRule delta;            // of a layer without a cache
    BranchWeights cross;
    Linear cross_keys;
} LayerWeights;

typedef struct {
    Norm norm;
    int tile_count;
    Linear *tiles; // each for the device's chunk_vocabulary tokens; the last is padded to a multiple of 8
} HeadWeights;

// Fitted tables that stay on the device from one pass to the next; see storage.c.
typedef struct {
    Arena arena;
    GBytes *source;
    DeviceTable *cells; // on the host; each is uploaded when it is first needed
} KeptTables;

// The parts that are on the device at a time, from the fastest way to the smallest. With two, one is read while the
// other computes.
typedef enum { KEEP_ALL, KEEP_TWO, KEEP_ONE } Keeping;

typedef struct Slots Slots;

typedef struct {
    Device *device;
    const Model *model;
    NumberType type;
    bool for_backward;
    size_t memory;       // that this rank may use of the device
    size_t weight_bytes; // that all weights take
    int sharers;         // the ranks that would hold them in common
    // These may change until something is loaded.
    Keeping keeping;
    int fixed_layers; // with KEEP_TWO: the first so many stay as well
    Slots *slots;
    int64_t chunk_rows;
    bool only_counts; // its passes take no memory and must not run; their arenas say how much they would take
    LayerWeights *layers;
    HeadWeights head;
    KeptTables tables;
    void (*report)(double share_done); // of the running pass; may be NULL
    size_t peak_bytes;                 // weights and activations, since it was last set to 0
} Engine;

// It keeps as many parts as fit in two thirds of `memory`.
Engine *engine_open(Device *device, const Model *model, NumberType type, size_t memory, bool for_backward);
void engine_close(Engine *engine);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Engine, engine_close)

// Chooses again, before anything is loaded.
void engine_set_memory(Engine *engine, size_t memory, int sharers);

// Unless the engine is resident, what these give lasts until the next call of either.
const LayerWeights *engine_layer(Engine *engine, int layer, bool backward, GError **error);
const HeadWeights *engine_head(Engine *engine, bool backward, GError **error);

static inline bool engine_is_resident(const Engine *engine) {
    return engine->keeping == KEEP_ALL;
}

// This rank's share.
size_t engine_planned_weight_bytes(const Engine *engine);

// Whether that is no more than two thirds of the memory.
bool engine_weights_fit(const Engine *engine);

// What activations may take.
size_t engine_spare_bytes(const Engine *engine);

void engine_drop_tables(Engine *engine);

Arena engine_new_arena(const Engine *engine);

// Raises the peak to these activations and the weights that are loaded now.
void engine_note_use(Engine *engine, size_t activation_bytes);
