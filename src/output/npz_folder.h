// The four files of `extract --npz`. matrix_files.h writes the two that hold matrices.
#pragma once

#include "output/folder.h"

#define TOKENS_NPZ "tokenized_input.npz"
#define ATTENTION_NPZ "attention_matrices_multihead.npz"
#define ROUTER_NPZ "routing_matrices.npz"
#define NPZ_METADATA "metadata.txt"

typedef struct {
    const char *model, *weights, *precision;
    int length; // that was asked for
    const GArray *tokens;
    const char *text;     // that they stand for
    const GArray *stacks; // of LayerStack
} NpzFacts;

// Rank 0 only, once the summary has the sizes of the other two.
bool npz_folder_add_small_files(const ResultFolder *folder, Results *results, NpzFacts facts, GError **error);
