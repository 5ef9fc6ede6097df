// Prices the engines' many formats on a few of a window's vectors. Each is drawn with a chance in proportion to its
// squared gradient, and weighted so that the price is unbiased. All reads count, as engines spare no tokens.
#pragma once

#include "cache/shortlist.h"
#include "pass/magnitudes.h"
#include "pass/pass.h"

// By place in the shortlist.
typedef struct {
    double stored[SHORTLIST_MAX];
    double queries[SHORTLIST_MAX]; // in a key cell: of rounding the queries that read it
} SpotPrices;

// What one window shows of one cell.
typedef struct {
    SpotPrices prices;
    Magnitudes magnitudes; // of all its values
} Spot;

typedef struct {
    Pass *pass;
    const Shortlist *shortlist;
    uint64_t key;
    int64_t draws; // for each cell
    const Format *formats;
    float *scales;
    Matrix squares, vectors, gradients, errors, dots;
    int32_t *sources;
    float *host_squares, *host_dots;
    int32_t *host_sources;
    double *weights;
} SpotMeter;

// Its pass frees it. `shortlist` may be NULL if the pass only counts bytes.
SpotMeter spot_meter_new(Pass *pass, const Shortlist *shortlist, uint64_t key);

// Fills the side's cells of `spots`. `host_vectors` is a copy of the side, and the gradients count `gradient_scale`
// times.
void spot_meter_side(const SpotMeter *meter, Spot *spots, int layer, Side side, Matrix host_vectors,
                     const AttentionGradients *gradients, double gradient_scale);
