// Rotary position embedding: its frequencies under each kind of scaling, and the table that the rope op reads.
#pragma once

#include "kernels/math/format.h"
#include "model/settings.h"

typedef enum { ROTARY_UNSCALED, ROTARY_LINEAR, ROTARY_LLAMA3, ROTARY_YARN } RotaryScaling;

typedef struct {
    int size; // values of a head that turn
    float frequencies[HEAD_SIZE_MAX / 2];
    float amplitude;
    int64_t longest; // positions that the model was trained or scaled for
    // Where the frequencies came from. The factor is linear scaling's or YaRN's, and the rest YaRN's.
    RotaryScaling scaling;
    double theta, factor;
    int original_length;
    bool has_own_ramp;
} Rotary;

float rotary_unscaled_frequency(const Rotary *rotary, int pair);
double rotary_yarn_amplitude(double factor, double weight);

// `parameters` is transformers' rope_parameters, complete with rope_theta.
void rotary_read(Rotary *rotary, Settings parameters, int head_size, int max_positions);

// After that, for DeepSeek's reading of mscale and mscale_all_dim. Gives its factor on all of an attention score.
float rotary_use_deepseek_scales(Rotary *rotary, Settings parameters);

// Fills a host table [position, size].
void rotary_fill_table(const Rotary *rotary, Matrix table);
