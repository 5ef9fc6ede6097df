// Random numbers that depend on a key alone, so that any rank can make any draw.
#pragma once

#include <math.h>

#include "base/matrix.h"

// What a seed's key is first split by.
typedef enum { DRAWS_RECALL, DRAWS_PROBE, DRAWS_SAMPLE, DRAWS_TOKEN } Draws;

// A new key from a key and a number; SplitMix64's mixing function.
SHARED_INLINE uint64_t random_key(uint64_t key, uint64_t number) {
    uint64_t z = key + (number + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

// Strictly between 0 and 1.
SHARED_INLINE double random_uniform(uint64_t key) {
    return ((double)(key >> 12) + 0.5) * 0x1p-52;
}
