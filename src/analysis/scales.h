// Fits the scales that a format keeps for all heads of a layer's keys or values.
#pragma once

#include "kernels/math/format.h"

// Fills [format][SCALES_MAX] from f32 host vectors [rows, heads * head_size]. No format's scales depend on the other
// formats or on the threads. They are not finite if a value is not.
void scales_fit(float *scales, const Format *formats, int count, Matrix vectors, int head_size);
