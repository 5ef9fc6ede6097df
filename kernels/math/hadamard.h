// The orthonormal Sylvester transform, which is its own inverse.
#pragma once

#include "kernels/math/numbers.h"

// On each `block` values, a power of two from 8 up. The first three steps go together, eight values at a time: alone,
// their loops are too short to be fast.
SHARED_INLINE void hadamard_blocks(float *x, int size, int block) {
    float scale = 1.0f / sqrtf((float)block);
    for (float *v = x; v < x + size; v += 8) {
        float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
        float e = v[4] + v[5], f = v[4] - v[5], g = v[6] + v[7], h = v[6] - v[7];
        float fours[8] = {a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h};
        for (int i = 0; i < 4; i++) {
            v[i] = (fours[i] + fours[i + 4]) * scale;
            v[i + 4] = (fours[i] - fours[i + 4]) * scale;
        }
    }
    for (int step = 8; step < block; step *= 2)
        for (float *v = x; v < x + size; v += 2 * step)
            for (int i = 0; i < step; i++) {
                float left = v[i], right = v[i + step];
                v[i] = left + right;
                v[i + step] = left - right;
            }
}

// On blocks of the largest power of two that divides `size`.
SHARED_INLINE void hadamard_rotate(float *x, int size) {
    hadamard_blocks(x, size, size & -size);
}
