// Measures what formats without a table do to the keys and values of the layer that a pass is at.
#pragma once

#include "pass/survey.h"

// Of one format in one cell. A price is half the sum of (gradient . error)^2 over the vectors.
typedef struct {
    double mse;
    double kl;           // through the far reads of all but the sinks
    double kl_all_reads; // as an engine without sinks or a recent window stores it
} Price;

typedef struct {
    Pass *pass;
    int format_count;
    const Format *formats; // [format][head]
    Matrix error, dots;
    float *host_dots;
} Meter;

// Its pass frees it.
Meter meter_new(Pass *pass, const Format *formats, int count);

// Adds to [cell][format]: each sample's mean squared error and, unless `gradients` is NULL, the prices.
void meter_layer(const Meter *meter, Price *sums, int layer, const AttentionGradients *gradients, int sinks);

// Adds all layers' errors, from one forward pass with an exact cache.
bool meter_batch(Price *sums, Engine *engine, Batch batch, const Format *formats, int count, JournalKey key,
                 GError **error);
