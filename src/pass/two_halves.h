// An encoder-decoder's forward pass over one sequence. The encoder reads the tokens; the decoder reads its start token
// and all but the last of them.
#pragma once

#include "pass/mixture.h"

typedef enum { READ_IN_ENCODER, READ_IN_DECODER, READ_ACROSS, READING_COUNT } Reading;

typedef struct {
    Engine *engine;
    Arena arena;
    int64_t rows, chunk_rows;
    Matrix residual, encoded;  // f32, and the encoder's normed output
    Matrix normed, projected;  // [rows, width], and [rows, all queries, then keys, then values]
    Matrix mixed;              // [rows, heads * head size]
    Matrix weights;            // of one head: [chunk_rows, rows rounded up to 8]
    float *figures;            // which the op writes beside them
    Matrix biases[HALF_COUNT]; // f32 [head, 2 * rows - 1] by key - query + rows - 1
    Matrix hidden, activated;  // [chunk_rows, ...]
    float *encoder_norm;
    Matrix wide_normed;
    Routing routing;
    Mixture mixture;
} TwoHalves;

TwoHalves two_halves_start(Engine *engine, int64_t rows);
void two_halves_clear(TwoHalves *pass);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(TwoHalves, two_halves_clear)

// Of the device, beside the weights.
size_t two_halves_bytes(const Engine *engine, int64_t rows);

// Any of these may be NULL, and one that gives false ends the pass. Layers are numbered within their half.
typedef struct {
    bool (*agree)(bool sound, GError **error); // passes on each check of memory
    bool (*see_attention)(void *context, Reading reading, int layer, Matrix queries, Matrix keys, Matrix bias,
                          GError **error);
    // After each layer. `routing` is NULL if it has no experts.
    bool (*see_layer)(void *context, Half half, int layer, const Routing *routing, GError **error);
    void *context;
} Watcher;

// Runs the model's layers from `first` to `end - 1`, and leaves their output in `residual`. Unless `first` is 0, that
// and `encoded` hold what the layers before left.
bool two_halves_run(TwoHalves *pass, const int32_t *tokens, int first, int end, Watcher watcher, GError **error);
