// Counts of values by magnitude, from which fp8 scales and what they clip follow exactly.
#pragma once

#include "base/matrix.h"

// A bin is a quarter of an octave with its upper edge, so E4M3's limits times a power of two are edges.
enum { MAGNITUDE_BINS = 256 };

typedef struct {
    uint32_t zeros;
    uint32_t counts[MAGNITUDE_BINS]; // the first and last also hold what lies beyond them
} Magnitudes;

// `values` is f32, on the host.
void magnitudes_add(Magnitudes *magnitudes, Matrix values);

float magnitude_bin_edge(int bin);

// The highest bin that holds a value, or -1.
int magnitudes_top(const Magnitudes *magnitudes);

// The least power of two that keeps twice the bin's edge within E4M3; 1 for bin -1. As E4M3 is a floating format, the
// room costs nothing but at the very smallest values.
float e4m3_scale_for(int top_bin);
