// Takes layers' attention and router logits from a pass to the files. Every rank runs the pass; the blocks of the
// matrices are dealt out to be computed and compressed, and rank 0 writes them in order. All calls are collective.
#pragma once

#include "commands/run.h"
#include "output/matrix_files.h"
#include "pass/bookmark.h"

typedef struct {
    Run *run;
    GArray *stacks;     // of LayerStack; borrowed
    MatrixFiles *files; // on rank 0
    double file_bytes, started;
    Bookmark mark;
    Arena arena;
    void *values, *host_values; // for the largest block
    float *figures, *host_figures;
    int64_t dealt;  // blocks so far
    int not_finite; // the layer whose matrix made a call fail for that reason, or -1
} Extraction;

// Not collective. Says how large the files can get, and gives that.
double extraction_announce(const GArray *stacks, bool with_npz);

// Not collective: what extraction_start takes of the device.
size_t extraction_device_bytes(const GArray *stacks);

bool extraction_start(Extraction *extraction, Run *run, GArray *stacks, double file_bytes, GError **error);
void extraction_clear(Extraction *extraction);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Extraction, extraction_clear)

// Takes up a stopped run, whose state it puts into the matrices that the pass carries from layer to layer; `encoded`
// may have no rows. Otherwise begins the files, and refuses a disk with less room than `file_bytes`.
bool extraction_open(int *layers_done, Extraction *extraction, Matrix residual, Matrix encoded, GError **error);

// Saves, if that is due.
bool extraction_end_layer(Extraction *extraction, int layers_done, bool is_last, GError **error);

// On the device, in any types.
typedef struct {
    Matrix queries, keys; // [the stack's queries, heads * head size], [its keys, kv heads * head size]
    int head_size;
    float scale;
    Matrix bias; // f32 [head, queries + keys - 1] by key - query + queries - 1; or without data
} LayerAttention;

// Both do nothing for a layer that is not chosen.
bool extraction_add_attention(Extraction *extraction, LayerStack *stack, int layer, LayerAttention attention,
                              GError **error);
bool extraction_add_router(Extraction *extraction, LayerStack *stack, int layer, Routing routing, GError **error);

// Completes the files, and adds all else to the results.
bool extraction_finish(Extraction *extraction, Results *results, GError **error);
