// What is stored of a comparison of weight formats.
#pragma once

#include "analysis/weight_trial.h"
#include "output/results.h"

// The name of a format's file in a result folder, and all such names.
#define WEIGHT_FILES                                                                                                   \
    "F32.gguf", "F16.gguf", "BF16.gguf", "Q8_0.gguf", "Q6_K.gguf", "Q5_K_M.gguf", "Q4_K_M.gguf", "Q4_0.gguf"
char *weight_file_name(const WeightFormat *format);

// The summary's `arms` and `recommendation`, and /arms, /scores and /generations.
void results_add_weight_trials(Results *results, const WeightTrial *trials, const Measurements *all, double max_kl,
                               int prompts, int max_tokens);

// After that, on rank 0: the summary's `generations` and `checks`, and each arm's counts of them. `prompts` is from
// prompts_read.
void results_add_generations(Results *results, const WeightTrial *trials, GStrv prompts, int max_tokens,
                             const Tokenizer *tokenizer);
