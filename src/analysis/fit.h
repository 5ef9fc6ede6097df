// Fits a cell's table to a sample of its vectors x and their gradients g.
//
// The code's error is nearly white, with a size proportional to |y|, so a table's price is proportional to the sum of
// |forward (x - centre)|^2 |inverse^T g|^2. Holding one factor fixed, the other is a weighted covariance; for a
// covariance C of x and F of g, the best table makes the two equal and diagonal. A Hadamard rotation then spreads them
// evenly over the values.
#pragma once

#include "cache/fitted.h"
#include "kernels/arena.h"

// `host` is a CPU device. The table is always invertible: the identity, if the sample is empty.
void fit_table(FittedTable table, Device *host, Matrix vectors, Matrix gradients);
