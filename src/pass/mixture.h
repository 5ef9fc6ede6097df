// One bank of experts on some rows. Each pair of a row and a chosen expert is a slot. Slots are sorted by expert and
// run in batches, so that an expert's rows are one matrix product. A row's results are added in the order of its
// experts, however the batches fall.
#pragma once

#include "pass/engine.h"

// What routing leaves behind. For a bank without a router, the first three are empty.
typedef struct {
    Matrix logits;    // f32 [rows, experts], with gaps between the rows
    int32_t *choices; // [rows, chosen], rising in each row
    float *weights;   // [rows, chosen]
    Matrix hidden;    // only for a backward pass: [slots, what an expert projects to]
} Routing;

Routing routing_new(Arena *arena, BankShape shape, bool has_router, int64_t rows);
Matrix routing_new_hidden(Arena *arena, BankShape shape, NumberType type, int64_t rows);
Routing routing_rows(Routing all, BankShape shape, int64_t first, int64_t count);

// Buffers for one bank.
typedef struct {
    Device *device;
    BankShape shape;
    Activation activation;
    int capacity; // if above 0, an expert takes only its first so many rows of a call

    int32_t *places;  // [rows, chosen]: each pair's slot, or -1
    int32_t *sources; // [slots]: each slot's row
    int32_t *host_places, *host_sources;
    int32_t *starts, *batch_starts;          // host [experts + 1]: each expert's first slot, of all and in a batch
    Matrix gathered, hidden, activated, out; // [slots of a batch, ...]
    // Only for a backward pass.
    Matrix activated_again, activated_gradient, hidden_gradient;
    float *weight_gradients; // [slots]
    Matrix logit_gradients;
} Mixture;

// For up to `rows` rows of `width` values a call.
Mixture mixture_new(Arena *arena, BankShape shape, Activation activation, NumberType type, int64_t width, int64_t rows,
                    int64_t batch_slots, bool for_backward);

// Fills the logits, choices and weights from f32 rows.
void mixture_route(const Mixture *mixture, Routing routing, Matrix normed, const BankWeights *weights);

// Adds the experts' results to the f32 `sum`. `normed` has any type.
void mixture_add(const Mixture *mixture, Matrix sum, Matrix normed, Routing routing, const BankWeights *weights);

// Both gradients are f32. Without `accumulate`, the first starts at zero.
void mixture_backward(const Mixture *mixture, Matrix normed_gradient, Matrix sum_gradient, Routing routing,
                      const BankWeights *weights, bool accumulate);
