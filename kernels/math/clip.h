#pragma once

#include <math.h>

#include "base/matrix.h"

// A NaN stays one.
SHARED_INLINE float clip_value(float x, float limit) {
    return x > limit ? limit : x < -limit ? -limit : x;
}

SHARED_INLINE float clip_gradient(float given, float x, float limit) {
    return fabsf(x) > limit ? 0 : given;
}
