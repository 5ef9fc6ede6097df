// The fp8 scales that an engine reads from a checkpoint, fitted on the captured windows.
#pragma once

#include "pass/spot_meter.h"

typedef enum { SCALING_NONE, SCALING_BY_LAYER, SCALING_BY_HEAD, SCALING_COUNT } Scaling;

// Shares of all values. Each window is judged with the scales of the others, so with one window only SCALING_NONE has
// them, and the rest are NaN.
typedef struct {
    double clipped;
    double flushed; // to zero, from another value
} Fp8Losses;

typedef struct {
    float *scales[SCALING_COUNT]; // [cell]
    Fp8Losses losses[SCALING_COUNT];
} Fp8Scales;

// `spots` is [window][cell].
Fp8Scales fp8_scales_fit(const ModelConfig *config, const Spot *const *spots, int windows);
void fp8_scales_clear(Fp8Scales *fp8);

// Gives an arm with fp8 the scales by layer.
void fp8_scales_equip(const Fp8Scales *fp8, Arm *arm);
