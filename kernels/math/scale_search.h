// Of some magnitudes, each with both signs, the scale whose signed codes have the least squared error.
//
// Each candidate sums its errors in the order of the values, so every device makes the same choice. The loops run over
// candidates: a CPU takes them as one vector, and a GPU thread keeps them in registers.
#pragma once

#include "kernels/math/even_codes.h"

enum { SEARCH_WIDTH = 16, SEARCHED_MAGNITUDES = 32 };

// Both as integers with the order of their floats, whose minima vectorize.
typedef struct {
    uint32_t error;
    int32_t scale;
} ScaleChoice;

// Need not keep a NaN.
SHARED_INLINE float limit_code(float code, float low, float high) {
#ifdef __CUDA_ARCH__
    return fminf(fmaxf(code, low), high);
#else
    code = code > low ? code : low;
    return code < high ? code : high;
#endif
}

// Tries SEARCH_WIDTH magnitudes. Of equally good scales the lowest wins.
SHARED_INLINE ScaleChoice try_magnitudes(ScaleChoice best, const float *x, int count, int bits,
                                         const float *magnitudes) {
    float inverses[SEARCH_WIDTH], as_positive[SEARCH_WIDTH], as_negative[SEARCH_WIDTH], lowest = lowest_code(bits);
    LOOP_IN_REGISTERS
    for (int j = 0; j < SEARCH_WIDTH; j++) {
        inverses[j] = 1 / (magnitudes[j] > 0 ? magnitudes[j] : 1);
        as_positive[j] = as_negative[j] = 0;
    }
    for (int i = 0; i < count; i++) {
        float value = x[i];
        LOOP_IN_REGISTERS
        for (int j = 0; j < SEARCH_WIDTH; j++) {
            float code = round_to_even(value * inverses[j]);
            float positive = value - limit_code(code, lowest, -lowest - 1) * magnitudes[j];
            float negative = value - limit_code(code, lowest + 1, -lowest) * magnitudes[j];
            as_positive[j] += positive * positive;
            as_negative[j] += negative * negative;
        }
    }
    uint32_t least = best.error;
    LOOP_IN_REGISTERS
    for (int j = 0; j < SEARCH_WIDTH; j++) {
        uint32_t positive = float_to_bits(as_positive[j]), negative = float_to_bits(as_negative[j]);
        uint32_t lower = negative < positive ? negative : positive;
        least = lower < least ? lower : least;
    }
    int32_t scale = least == best.error ? best.scale : INT32_MAX;
    LOOP_IN_REGISTERS
    for (int j = 0; j < SEARCH_WIDTH; j++) {
        int32_t magnitude = (int32_t)(float_to_bits(magnitudes[j]) & INT32_MAX);
        int32_t own = float_to_bits(as_positive[j]) == least ? magnitude : INT32_MAX;
        own = float_to_bits(as_negative[j]) == least ? -magnitude : own;
        scale = own < scale ? own : scale;
    }
    ScaleChoice choice = {least, scale};
    return choice;
}

SHARED_INLINE float chosen_scale(ScaleChoice choice) {
    return choice.scale < 0 ? -float_from_bits(-choice.scale) : float_from_bits(choice.scale);
}

// A header is an index among the dictionary's magnitudes, then a sign.
SHARED_INLINE float dictionary_scale(uint32_t header, const float *dictionary) {
    return header & 1 ? -dictionary[header >> 1] : dictionary[header >> 1];
}

// `magnitude_count` is a multiple of SEARCH_WIDTH.
SHARED_INLINE uint32_t dictionary_encode(float *x, int count, int bits, const float *dictionary, int magnitude_count) {
    ScaleChoice best = {UINT32_MAX, INT32_MAX};
    for (int first = 0; first < magnitude_count; first += SEARCH_WIDTH) {
        float magnitudes[SEARCH_WIDTH];
        LOOP_IN_REGISTERS
        for (int j = 0; j < SEARCH_WIDTH; j++)
            magnitudes[j] = dictionary[first + j];
        best = try_magnitudes(best, x, count, bits, magnitudes);
    }
    float scale = signed_encode(x, count, bits, chosen_scale(best));
    int index = 0;
    for (int i = 0; i < magnitude_count; i++) {
        int match = dictionary[i] == fabsf(scale) ? i : 0;
        index = match > index ? match : index;
    }
    return (uint32_t)index << 1 | (scale < 0);
}

// The f16 candidates put the largest magnitude within bits / 2 codes of 2^(bits - 1). absmax_scale is one of them.
SHARED_INLINE float searched_scale(const float *x, int count, int bits) {
    float largest = largest_magnitude(x, count), spacing = (float)bits / (float)SEARCHED_MAGNITUDES;
    ScaleChoice best = {UINT32_MAX, INT32_MAX};
    for (int first = -SEARCHED_MAGNITUDES / 2; first < SEARCHED_MAGNITUDES / 2; first += SEARCH_WIDTH) {
        float magnitudes[SEARCH_WIDTH];
        LOOP_IN_REGISTERS
        for (int j = 0; j < SEARCH_WIDTH; j++)
            magnitudes[j] = f16_round_saturating(largest / ((float)(first + j) * spacing - lowest_code(bits)));
        best = try_magnitudes(best, x, count, bits, magnitudes);
    }
    return chosen_scale(best);
}
