// A run of layers whose attention matrices have one shape, and what `extract` keeps of it. A decoder-only model has one
// stack; an encoder-decoder has "encoder", "decoder" and "cross".
#pragma once

#include "kernels/math/attention_matrix.h"
#include "output/results.h"

typedef struct {
    int number; // in the model
    int place;  // among the stack's layers that have such a matrix, chosen or not
    int window; // of its attention, or 0
} ChosenLayer;

typedef struct {
    const char *name; // NULL if it is the only one
    int64_t queries, keys;
    bool causal;
    bool left_out_of_npz;
    int experts, chosen_experts;              // of a layer, and of those for a token
    GArray *heads;                            // of int: the chosen ones
    GArray *attention_layers, *router_layers; // of ChosenLayer
    // Filled by the run.
    double *figures;     // [attention layer][head][FIGURE_COUNT], summed over the queries
    double *choices;     // [router layer][expert]: the tokens that chose it
    int16_t *thumbnails; // [attention layer][head][side][side]: see output/thumbnail.h
} LayerStack;

// Without layers or heads.
LayerStack layer_stack_new(const char *name, int64_t queries, int64_t keys, bool causal);
void layer_stack_clear(void *stack);

void layer_stack_choose_heads(LayerStack *stack, const bool *chosen, int count);

static inline ChosenLayer chosen_layer(const GArray *layers, guint index) {
    return g_array_index(layers, ChosenLayer, index);
}

// -1 if the layer is not chosen.
int chosen_layer_index(const GArray *layers, int number);

// Of a dataset: NAME/rest.
char *layer_stack_path(const LayerStack *stack, const char *rest);

// results.h5 holds a matrix in square chunks, and only those that have a value which some query reads.
enum { CHUNK_SIDE = 256 };

// Rows of a matrix, and the keys that they read, from the start of a chunk on.
typedef struct {
    int64_t first_row, rows, first_key, keys;
} RowBlock;

RowBlock layer_stack_block(const LayerStack *stack, int window, int64_t first_row, int64_t rows);

// Of RowBlock: a head's matrix, cut between chunks into parts of about equal work.
GArray *layer_stack_cut(const LayerStack *stack, int window);

// The attention probabilities of all chosen heads that are not masked.
double layer_stack_read_values(const LayerStack *stack);

// With the masked ones, in fp16.
static inline double layer_stack_dense_bytes(const LayerStack *stack) {
    return 2.0 * stack->attention_layers->len * stack->heads->len * (double)stack->queries * (double)stack->keys;
}

// The figures, thumbnails and load: their datasets, and an entry in the summary's "stacks".
void results_add_layer_stack(Results *results, const LayerStack *stack);
