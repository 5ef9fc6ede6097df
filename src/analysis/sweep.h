// What each format costs each cell.
#pragma once

#include "analysis/fp8_scales.h"
#include "pass/meter.h"

enum { MSE_AT_2, MSE_AT_4, MSE_AT_8, MSE_WIDTHS, SWEEP_RIVAL = MSE_WIDTHS };

typedef struct {
    const ModelConfig *config; // borrowed
    Spared spared;
    // mm2, mm4 and mm8; in a priced sweep then the rival, other formats without a table, and last the fitted ones.
    GArray *formats;
    int plain_count;     // those without a table
    GArray *choices;     // of int: the formats that a plan may have
    Price *prices;       // [cell][format]; NaN for what was not measured
    double *gradient_kl; // [cell][format], where an exact sweep has replaced some prices
    GBytes *tables[2];   // [cell], fitted before and after RoPE; NULL if no format needs them
    // The engines' formats, in a priced sweep.
    Shortlist shortlist;
    SpotPrices *spot_prices; // [cell]
    Fp8Scales fp8;           // only where the capture has run
} Sweep;

// `allowed` is an array of Format, or NULL for a sweep of squared errors alone.
Sweep sweep_new(const ModelConfig *config, const GArray *allowed, Spared spared);
void sweep_clear(Sweep *sweep);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Sweep, sweep_clear)

static inline bool sweep_is_priced(const Sweep *sweep) {
    return sweep->choices->len > 0;
}

static inline Format sweep_format(const Sweep *sweep, int index) {
    return g_array_index(sweep->formats, Format, index);
}

static inline int sweep_choice(const Sweep *sweep, int choice) {
    return g_array_index(sweep->choices, int, choice);
}

static inline Price *sweep_price(const Sweep *sweep, int cell, int format) {
    return &sweep->prices[cell * sweep->formats->len + format];
}

// Of the first `count` formats: their errors and, if the sweep is priced, their KL.
bool sweep_is_finite(const Sweep *sweep, int count);

// From each window's [cell] spots, which lie `stride` bytes apart.
void sweep_take_spots(Sweep *sweep, const void *spots, size_t stride, int windows);

bool sweep_needs_tables(const Sweep *sweep, bool after_rope);

// The sum of its cells' squared errors.
double sweep_entry_mse(const Sweep *sweep, Entry entry, int width);

// Of an arm whose formats the sweep has, with the sweep's spared tokens or none. A key cell's price includes
// that of rounding the queries that read it.
double sweep_predict_cell(const Sweep *sweep, const Arm *arm, int cell);
double sweep_predict(const Sweep *sweep, const Arm *arm);

// Gives the arm the sweep's spared tokens, and the tables that its formats need.
void sweep_equip(const Sweep *sweep, Arm *arm);

// An entry whose 4-bit error is under the threshold gets mm4 in all its cells; any other, mm8.
Arm *sweep_plan_by_threshold(const Sweep *sweep, double threshold);
