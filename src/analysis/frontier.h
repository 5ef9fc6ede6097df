// The settings of one engine that no other beats in both bytes and predicted KL.
#pragma once

#include "analysis/sweep.h"
#include "cache/setting.h"

typedef struct {
    Setting setting;
    int64_t bytes; // of one sequence
    double kl;
} Offer;

typedef struct {
    const ServingEngine *engine;
    // Of Offer, smallest first: among the settings that a stock build runs, and among all. Both are empty only if the
    // engine cannot run the model.
    GArray *stock, *any;
    Offer usual;       // its usual 8-bit setting, beaten or not; without an engine if the model cannot have that
    char *obstacle;    // why the model cannot have some type, or NULL
    GPtrArray *orders; // what the settings borrow
} Frontier;

// Before the sweep has prices, only the smallest settings are there.
Frontier frontier_of(const ServingEngine *engine, const Sweep *sweep, int64_t length);
void frontier_clear(Frontier *frontier);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Frontier, frontier_clear)

// With the fp8 scales that it needs, if the sweep has them.
Arm *offer_arm(const Offer *offer, const Sweep *sweep);
