// Changes an input a little: as a tree if it is JSON, and otherwise, or now and then, as bytes.
#pragma once

#include <glib.h>

// `other` is another input, from which parts may be copied.
GBytes *mutate(GRand *draws, GBytes *input, GBytes *other);
