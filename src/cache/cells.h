// A cell is the keys or the values of one KV head of one layer. With latent attention, the one cell of the keys' side
// is the rotary key, and the "heads" of the values' side are the parts of the latent. All cells have the head size,
// and are numbered [cached layer][side][head].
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

// The values never have fewer than the keys.
static inline int side_heads(const ModelConfig *config, Side side) {
    return side == SIDE_VALUES && config_has_latent(config) ? config->latent.parts : config->kv_heads;
}

static inline int side_width(const ModelConfig *config, Side side) {
    return side_heads(config, side) * config->head_size;
}

static inline int layer_cell_count(const ModelConfig *config) {
    return side_heads(config, SIDE_KEYS) + side_heads(config, SIDE_VALUES);
}

static inline int cell_count(const ModelConfig *config) {
    return config->cached_count * layer_cell_count(config);
}

static inline int cell_number(const ModelConfig *config, Cell cell) {
    return config->cached_places[cell.layer] * layer_cell_count(config) +
           (int)cell.side * side_heads(config, SIDE_KEYS) + cell.head;
}

static inline Cell cell_at(const ModelConfig *config, int number) {
    int layer = config->cached_layers[number / layer_cell_count(config)];
    int within = number % layer_cell_count(config), keys = side_heads(config, SIDE_KEYS);
    return within < keys ? (Cell){layer, SIDE_KEYS, within} : (Cell){layer, SIDE_VALUES, within - keys};
}

// What the maps and the tables have a place for: both cells of a KV head, or one cell of latent attention.
typedef struct {
    int layer, head;
    Side first, last;
} Entry;

static inline Entry entry_of(const ModelConfig *config, Cell cell) {
    return config_has_latent(config) ? (Entry){cell.layer, cell.head, cell.side, cell.side}
                                     : (Entry){cell.layer, cell.head, SIDE_KEYS, SIDE_VALUES};
}

static inline int entry_cell(const ModelConfig *config, Entry entry, Side side) {
    return cell_number(config, (Cell){entry.layer, side, entry.head});
}

// Stored results have the order [cached layer][head][side], with gaps where the keys have fewer heads.
static inline int cell_stored_count(const ModelConfig *config) {
    return side_count(config) * side_heads(config, SIDE_VALUES);
}

static inline int cell_stored_number(const ModelConfig *config, int number) {
    Cell cell = cell_at(config, number);
    return (config->cached_places[cell.layer] * side_heads(config, SIDE_VALUES) + cell.head) * SIDE_COUNT +
           (int)cell.side;
}
