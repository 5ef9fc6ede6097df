// A model's RoPE, and the three ways to apply it. They differ in more than the sign where YaRN scales the table.
#pragma once

#include "kernels/ops.h"
#include "model/config.h"

typedef enum { TURN_FORWARD, TURN_GRADIENT_BACK, TURN_VALUE_BACK } Turn;

// On the host, for all layers: the global RoPE's columns, then the local one's. The caller frees its data.
Matrix rope_table_new(const ModelConfig *config, int64_t positions);

Rope rope_of(const ModelConfig *config, int layer, Matrix table, const int32_t *positions, Turn turn);
