// A cell is the keys or the values of one KV head of one layer. Cells are numbered [cached layer][side][head].
#pragma once

#include "model/config.h"

typedef enum { SIDE_KEYS, SIDE_VALUES, SIDE_COUNT } Side;

static inline const char *side_letter(Side side) {
    return side == SIDE_KEYS ? "k" : "v";
}

typedef struct {
    int layer; // among all of the model's
    Side side;
    int head;
} Cell;

static inline int side_count(const ModelConfig *config) {
    return config->cached_count * SIDE_COUNT;
}

static inline int side_number(const ModelConfig *config, int layer, Side side) {
    return config->cached_places[layer] * SIDE_COUNT + (int)side;
}

static inline int cell_count(const ModelConfig *config) {
    return side_count(config) * config->kv_heads;
}

static inline int cell_number(const ModelConfig *config, Cell cell) {
    return side_number(config, cell.layer, cell.side) * config->kv_heads + cell.head;
}

static inline Cell cell_at(const ModelConfig *config, int number) {
    int heads = config->kv_heads;
    return (Cell){config->cached_layers[number / heads / SIDE_COUNT], (Side)(number / heads % SIDE_COUNT),
                  number % heads};
}

// Stored results have the order [cached layer][head][side].
static inline int cell_stored_number(const ModelConfig *config, int number) {
    Cell cell = cell_at(config, number);
    return (config->cached_places[cell.layer] * config->kv_heads + cell.head) * SIDE_COUNT + (int)cell.side;
}
