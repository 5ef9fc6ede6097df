// Fits one cell's tables, and prices its fitted formats on vectors that the pricing tables were not fitted on.
#pragma once

#include "analysis/reservoir.h"
#include "analysis/sweep.h"

// One thread's means.
typedef struct {
    Device *host;        // a CPU device of its own, for fitting
    Device *device;      // for pricing: the same, or a GPU
    GMutex *device_lock; // if threads share that
    GError *error;       // the first
} Pricer;

// Fills the sweep's prices of the cell's fitted formats into `prices`, [format], and its tables into `tables`,
// [before and after RoPE]. `rope_table` covers the sample's positions.
void price_cell(Price *prices, float *tables, Pricer *pricer, const Sweep *sweep, Cell cell, const CellSample *sample,
                Matrix rope_table);

// Once all cells are priced. A head that was idle on the fit text may not be on other text, and at one bit it would
// then cost more than all that it saved. So each fitted price gains a tenth of that format's median price on its side.
void hedge_prices(Sweep *sweep);
