// The activations of math/activation.h on vectors. Each but the sigmoid is x times a gate between 0 and 1.
#pragma once

#include "kernels/cpu/tuned/simd.h"

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + exponential(-maximum(splat(-44), x)));
}

// The normal distribution function, within 1e-7: a minimax fit of its tail.
INLINE Floats normal_distribution(Floats x) {
    Floats t = 1.0f / (1.0f + 0.3f * maximum(x, -x));
    Floats fit = 0.116186351f +
                 t * (0.139077765f + t * (0.079658522f + t * (0.063259295f + t * (0.167469141f - t * 0.0656511517f))));
    Floats tail = t * fit * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1.0f - tail);
}

INLINE Floats activation_gate(Activation activation, Floats x) {
    if (activation == ACTIVATION_RELU)
        return choose(x > 0, splat(1), splat(0));
    return activation == ACTIVATION_GELU ? normal_distribution(x)
                                         : sigmoid(activation == ACTIVATION_GELU_TANH ? GELU_TANH_ARGUMENT(x) : x);
}

INLINE Floats activated(Activation activation, Floats x) {
    return (activation == ACTIVATION_SIGMOID ? splat(1) : x) * activation_gate(activation, x);
}

INLINE Floats activated_slope(Activation activation, Floats x) {
    if (activation == ACTIVATION_SIGMOID) {
        Floats small = sigmoid(-maximum(x, -x));
        return small * (1.0f - small);
    }
    Floats gate = activation_gate(activation, x);
    if (activation == ACTIVATION_RELU)
        return gate;
    if (activation == ACTIVATION_GELU)
        return gate + x * NORMAL_DENSITY_AT_0 * exponential(-0.5f * x * x);
    return gate + x * gate * (1.0f - gate) * (activation == ACTIVATION_SILU ? splat(1) : GELU_TANH_ARGUMENT_SLOPE(x));
}
