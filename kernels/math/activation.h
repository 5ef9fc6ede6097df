#pragma once

#include <math.h>

#include "base/matrix.h"

typedef enum { ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_GELU_TANH, ACTIVATION_SIGMOID, ACTIVATION_RELU } Activation;

// The tanh form of GELU is x * sigmoid(GELU_TANH_ARGUMENT(x)). A macro, so that it also takes vectors.
#define GELU_TANH_ARGUMENT(x) (1.5957691216057308f * (x) * (1.0f + 0.044715f * (x) * (x)))
#define GELU_TANH_ARGUMENT_SLOPE(x) (1.5957691216057308f * (1.0f + 0.134145f * (x) * (x)))
#define NORMAL_DENSITY_AT_0 0.3989422804014327f

SHARED_INLINE float activation_apply(Activation activation, float x) {
    if (activation == ACTIVATION_RELU)
        return x < 0 ? 0 : x;
    if (activation == ACTIVATION_GELU)
        return 0.5f * x * erfcf(-0.7071067811865476f * x);
    return (activation == ACTIVATION_SIGMOID ? 1.0f : x) /
           (1.0f + expf(activation == ACTIVATION_GELU_TANH ? -GELU_TANH_ARGUMENT(x) : -x));
}

SHARED_INLINE float activation_slope(Activation activation, float x) {
    if (activation == ACTIVATION_RELU)
        return x > 0 ? 1.0f : 0.0f;
    if (activation == ACTIVATION_GELU)
        return 0.5f * erfcf(-0.7071067811865476f * x) + x * NORMAL_DENSITY_AT_0 * expf(-0.5f * x * x);
    if (activation == ACTIVATION_SIGMOID) {
        float small = expf(-fabsf(x)); // 1 - sigmoid would lose the slope's digits
        return small / ((1.0f + small) * (1.0f + small));
    }
    bool silu = activation == ACTIVATION_SILU;
    float sigmoid = 1.0f / (1.0f + expf(silu ? -x : -GELU_TANH_ARGUMENT(x)));
    return sigmoid + x * sigmoid * (1.0f - sigmoid) * (silu ? 1.0f : GELU_TANH_ARGUMENT_SLOPE(x));
}
