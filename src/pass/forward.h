// The layer-major forward pass of one window under several arms.
#pragma once

#include "cache/arm.h"
#include "journal/journal.h"
#include "pass/pass.h"

// The window's tokens but the last are fed; the logits of the last `scored` of those predict the tokens after them.
typedef struct {
    const int32_t *tokens; // [context + scored + 1]
    int64_t context, scored;
} Window;

// What an arm hands to the output projection.
typedef struct {
    Engine *engine;
    Matrix normed;          // [scored, width]
    double earlier_seconds; // that stopped runs spent on it
} Outcome;

typedef struct {
    const Arm *const *each;
    int count;
    // NULL, or for each arm a key that names it with the window and the engine. A pass then saves between layers.
    const JournalKey *keys;
} Arms;

static inline Arms arms_of(const Arm *const *each, int count) {
    return (Arms){.each = each, .count = count};
}

static inline Arms arms_in(const GPtrArray *list) {
    return arms_of((const Arm *const *)list->pdata, (int)list->len);
}

static inline Arms arms_slice(Arms arms, int first, int count) {
    return (Arms){arms.each + first, count, arms.keys ? arms.keys + first : NULL};
}

// Fills one outcome an arm, with memory from `arena`. As many arms as the engine's memory allows go through the layers
// together, which saves time and changes no number.
bool forward_window(Outcome *outcomes, Arena *arena, Engine *engine, Window window, Arms arms, GError **error);

// The first arms that forward_window takes together: at least one, even if that does not fit.
typedef struct {
    int count;
    size_t bytes; // with `held_bytes`, which the caller holds meanwhile
} ArmGroup;

ArmGroup forward_first_group(const Engine *engine, Window window, Arms arms, size_t held_bytes);

static inline size_t forward_outcome_bytes(const Engine *engine, Window window) {
    return window.scored * engine->model->config.width * type_bytes(engine->type);
}
