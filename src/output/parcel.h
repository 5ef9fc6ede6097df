// A block of a matrix's rows, compressed for the files. It is an array of GByteArray, so that it can travel between
// ranks: the block's chunks for results.h5 row by row, then its strips for an npz. The two cannot share their bytes,
// as an npz has whole rows.
#pragma once

#include "output/layer_stack.h"

typedef struct {
    int64_t row, col;
} Corner;

// Of Corner: the chunks of a block that are stored.
GArray *parcel_corners(const LayerStack *stack, int window, RowBlock block);

// `values` is the block on the host, in f16. Uses all threads.
GPtrArray *parcel_of_attention(const LayerStack *stack, int window, RowBlock block, Matrix values, bool for_npz);
