// One window forwards and backwards with an exact cache: every cell's vectors with their gradients, and the prices of
// formats that need no table. Gradients are scaled so that a price is the window's mean KL.
#pragma once

#include "cache/arm.h"
#include "pass/forward.h"
#include "pass/meter.h"
#include "pass/spot_meter.h"

typedef struct {
    uint64_t key; // of the window's random signs
    Spared spared;
    const Format *formats;
    int format_count;
    const Shortlist *shortlist;
    const char *scratch; // a folder for layer inputs if the activations do not fit, or NULL for host memory
    // Gets host matrices [position, side_width]; a gradient is through the far reads, times `gradient_scale`.
    void (*take)(void *context, int layer, Side side, Matrix vectors, Matrix gradients, double gradient_scale);
    // The pass saves between layers under this key, with the parts that `list_taken` adds for what `take` has kept.
    JournalKey draft_key;
    bool (*list_taken)(void *context, GArray *parts, GError **error);
    void (*take_back)(void *context, const char *parts, size_t bytes);
    void *context;
} Capture;

// Of the device, if each layer's activations are computed again.
size_t capture_least_bytes(const Engine *engine, int64_t rows);

// A window's result is its Price [cell][format], then its Spot [cell].
static inline size_t capture_result_bytes(const ModelConfig *config, int format_count) {
    return cell_count(config) * (format_count * sizeof(Price) + sizeof(Spot));
}

// Fills `result`, which starts as zeros.
bool capture_window(void *result, Engine *engine, Window window, const Capture *capture, GError **error);
