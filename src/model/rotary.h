// Rotary position embedding: its frequencies under each kind of scaling, and the table that the rope op reads.
#pragma once

#include "kernels/math/format.h"
#include "model/settings.h"

typedef struct {
    int size; // values of a head that turn
    float frequencies[HEAD_SIZE_MAX / 2];
    float amplitude;
    int64_t longest; // positions that the model was trained or scaled for
} Rotary;

// `parameters` is transformers' rope_parameters, complete with rope_theta.
void rotary_read(Rotary *rotary, Settings parameters, int head_size, int max_positions);

// After that, for DeepSeek's reading of mscale and mscale_all_dim. Gives its factor on all of an attention score.
float rotary_use_deepseek_scales(Rotary *rotary, Settings parameters);

// Fills a host table [position, size].
void rotary_fill_table(const Rotary *rotary, Matrix table);
