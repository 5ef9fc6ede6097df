#include "pass/magnitudes.h"

#include <glib.h>

#include "kernels/math/level_codes.h"

// A float's exponent and first two digits, counted from 2^-32.
enum { SHIFT = 21, LOWEST = (127 - 32) << 2 };

void magnitudes_add(Magnitudes *magnitudes, Matrix values) {
    for (int64_t row = 0; row < values.rows; row++) {
        const float *x = matrix_at(values, row, 0);
        for (int64_t col = 0; col < values.cols; col++) {
            int32_t bits = (int32_t)float_to_bits(fabsf(x[col]));
            if (bits)
                magnitudes->counts[CLAMP(((bits - 1) >> SHIFT) - LOWEST, 0, MAGNITUDE_BINS - 1)]++;
            else
                magnitudes->zeros++;
        }
    }
}

float magnitude_bin_edge(int bin) {
    return float_from_bits((uint32_t)(bin + LOWEST + 1) << SHIFT);
}

int magnitudes_top(const Magnitudes *magnitudes) {
    int bin = MAGNITUDE_BINS - 1;
    while (bin >= 0 && !magnitudes->counts[bin])
        bin--;
    return bin;
}

float e4m3_scale_for(int top_bin) {
    return top_bin < 0 ? 1 : exp2f(ceilf(log2f(2 * magnitude_bin_edge(top_bin) / E4M3_MAX)));
}
