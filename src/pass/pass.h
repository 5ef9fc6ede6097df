// One batch of samples on its way through the layers: the buffers that its blocks share. Rows are the batch's tokens,
// one sample after another. All memory is taken at the start, and only one layer's keys and values exist at a time.
#pragma once

#include "cache/cells.h"
#include "model/turn.h"
#include "pass/absorption.h"
#include "pass/expansion.h"
#include "pass/mixture.h"
#include "text/samples.h"

// What a block leaves behind.
typedef struct {
    Matrix queries, attended;    // [rows, heads * query size]
    Matrix gated;                // if attention has gates: those, then `attended`
    Matrix exact[SIDE_COUNT];    // f32 [rows, side_width], keys after RoPE
    Routing routing[BANK_COUNT]; // of all rows; the routed bank's has the router's logits and choices
    // These have a chunk's rows, unless a backward pass needs them.
    Matrix projected, delta_in, mlp_hidden;
    Matrix outputs[BRANCH_COUNT]; // if a norm follows them
    // Only for a backward pass, but for the input of experts beside attention.
    Matrix inputs[BRANCH_COUNT]; // the residual that each branch read
    float *log_sum_exp;
} Activations;

// What a sequence that is decoded keeps of its earlier tokens.
typedef struct {
    int64_t length; // before the pass's rows. Above 0, there is only one row, and it reads the cache
    PackedCache *cache;
    float **delta_states; // host [layer]
    Absorption absorption;
} History;

typedef struct {
    Engine *engine;
    Device *device;
    const ModelConfig *config;
    Arena arena;
    Batch batch;
    int64_t rows, chunk_rows;
    Matrix rope_table;
    const int32_t *positions; // [rows]
    History *history;         // [sample], which each is added to; or NULL. All or none of them are empty

    int layer; // that a block is running
    Activations now;
    Matrix stored[SIDE_COUNT];            // what attention reads of the keys and values
    Matrix embedded, normed, post_normed; // [chunk rows, width]
    void *host_embedded;
    Matrix wide_hidden; // a chunk of `mlp_hidden` before it is rounded for a backward pass; or empty
    Matrix result;      // for pass_scratch: what a branch projects out
    // f32 [chunk rows, ...]: `projected`, if that is clipped or has norms over all heads; or the second product of
    // queries
    Matrix shaped;
    Expansion expansion;
    float *delta_state;
    void *delta_work;

    int64_t expert_rows;  // that are routed at a time
    Matrix expert_normed; // [expert rows, width]
    Matrix wide_normed;   // f32 [chunk rows, width], for the routers
    Mixture mixtures[BANK_COUNT];

    // For arms that need them; see storage.h.
    Matrix recent[SIDE_COUNT], transformed, decoded, one_head, rounded_queries, wide_queries;
} Pass;

// Callers add what else they need to the arena, then call pass_check.
Pass pass_start(Engine *engine, Batch batch, bool for_backward);
bool pass_check(Pass *pass, GError **error);
void pass_clear(Pass *pass);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Pass, pass_clear)

// f32 [rows, width]
Matrix pass_new_residual(Pass *pass);

// [rows, side_width]
Matrix pass_new_side(Pass *pass, Side side, NumberType type);

// [rows, heads * query size]. If attention has gates, it is the right half of `gated`.
Matrix pass_new_attended(Pass *pass, Matrix *gated);

// For a backward pass through this one layer. Those that a pass starts with serve any.
Activations pass_new_activations(Pass *pass, int layer);

// The position of a sample's first row.
static inline int64_t pass_origin(const Pass *pass, int64_t sample) {
    return pass->history ? pass->history[sample].length : 0;
}

void pass_embed(Pass *pass, Matrix residual);
void pass_report(const Pass *pass, double share_done);

// The part of a matrix for the chunk that starts at row `first`; its start, if it holds only one chunk.
static inline Matrix pass_chunk(const Pass *pass, Matrix matrix, int64_t first) {
    return matrix_rows(matrix, matrix.rows == pass->rows ? first : 0, MIN(pass->chunk_rows, pass->rows - first));
}

// A buffer that several shapes share, in one of them.
static inline Matrix pass_scratch(Matrix buffer, int64_t rows, int64_t cols) {
    return matrix_dense(buffer.data, buffer.type, rows, cols);
}

// A buffer made for the values' side, in the shape of either.
static inline Matrix pass_side_scratch(const Pass *pass, Matrix buffer, Side side) {
    return pass_scratch(buffer, pass->rows, side_width(pass->config, side));
}

// For rows from `first` on.
static inline Rope pass_rope(const Pass *pass, int64_t first, Turn turn) {
    return rope_of(pass->config, pass->layer, pass->rope_table, pass->positions + first, turn);
}
