// A model's tensors on the host, checked against its configuration and sorted by their use. All are views into the
// checkpoint; one that the model lacks has no data.
#pragma once

#include "model/config.h"

typedef struct {
    Matrix weight, bias; // single rows
} NormTensors;

// A layer adds branches to the residual: a mixer, which is attention or a DeltaNet; and an MLP, experts or both.
typedef enum { BRANCH_MIXER, BRANCH_MLP, BRANCH_EXPERTS, BRANCH_COUNT } Branch;

// `in` gives attention all queries, then any gates, all keys and all values; an MLP its gate, if it has one, then up;
// and a DeltaNet what math/delta.h lists.
typedef struct {
    NormTensors norm, post_norm;
    Product in, out;
} BranchTensors;

// The experts' branch has its products here.
typedef struct {
    int count;
    Product router;
    Product *in, *out; // [count]
} BankTensors;

typedef struct {
    BranchTensors branches[BRANCH_COUNT];
    BankTensors banks[BANK_COUNT];
    NormTensors query_norm, key_norm;
    Product query_up, expansion; // of latent attention
    struct {
        Matrix filter, decay_log, decay_bias, norm_weight;
    } delta;
    // A decoder's attention to its encoder. The branch gives the queries, and the product the keys, then the values.
    BranchTensors cross;
    Product cross_keys;
} LayerTensors;

typedef struct {
    ModelConfig config;
    Checkpoint *checkpoint;
    Matrix embedding, head; // [vocabulary, width]
    NormTensors final_norm;
    NormTensors encoder_norm;
    Matrix position_biases[HALF_COUNT]; // [bucket, head]
    LayerTensors *layers;
} Model;

Model *model_open(const char *folder, const ModelConfig *config, GError **error);
void model_close(Model *model);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Model, model_close)
