// A head's attention in a small square. A pixel is the highest probability of its queries for its keys, so that a thin
// line stays visible, and blocks can come in any order. It is an f16, whose codes from 0 up are in order as integers.
#pragma once

#include "output/layer_stack.h"

// Smaller where there are many heads.
int thumbnail_side(const LayerStack *stack);

// Of all chosen layers and heads.
size_t thumbnails_pixels(const LayerStack *stack);

// As if the rest of the matrix were 0. `values` is the block, on the host.
GByteArray *thumbnail_of_block(const LayerStack *stack, RowBlock block, Matrix values);

// Into the stack's own. `layer` and `head` count the chosen ones.
void thumbnail_merge(const LayerStack *stack, int layer, int head, const GByteArray *thumbnail);
