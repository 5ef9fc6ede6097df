// A product with an optional bias, on a device.
#pragma once

#include "kernels/ops.h"

typedef struct {
    Weights weights;
    const float *bias;
    Weights transposed; // once a backward pass has asked for it
} Linear;

static inline void linear_apply(Device *device, Matrix out, Matrix in, const Linear *linear, bool accumulate) {
    device->ops.matmul(device, out, in, &linear->weights, linear->bias, accumulate);
}
