// What bitsandbytes makes of a matrix by storing it as 4-bit NormalFloat and reading it back.
#pragma once

#include "base/matrix.h"

// Host matrices without gaps, of one type and a multiple of 8 values; `out` may be `in`. With `nested`, the blocks'
// scales are quantized too.
void nf4_round_trip(Matrix out, Matrix in, bool nested);
