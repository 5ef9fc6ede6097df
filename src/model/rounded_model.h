// A model whose matrices are held in a format's bytes. An engine reads those, and so does a GGUF file.
#pragma once

#include "model/model.h"
#include "model/weight_format.h"

typedef struct {
    int64_t bytes, values;               // of all tensors; norms and biases are f32
    int64_t parameters;                  // the values, without a copy of the embedding as the head
    int64_t matrices[WEIGHT_TYPE_COUNT]; // how many have each type
} WeightSize;

typedef struct {
    const WeightFormat *format;
    Model model;            // borrows the source's checkpoint
    Module embedding, head; // the head has no rows if the embedding serves as both
    WeightSize size;
    GPtrArray *modules, *memory;
} RoundedModel;

// Only chooses the types, which is quick. Until it is encoded, the model is still the source.
RoundedModel *rounded_model_new(const Model *source, const WeightFormat *format);
void rounded_model_encode(RoundedModel *rounded);
void rounded_model_free(RoundedModel *rounded);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(RoundedModel, rounded_model_free)

// The module's [outputs, inputs] in the type that it was given, to be freed with g_free.
uint8_t *module_encode(const Module *module);
