// What one format of the weights measured, beside its Measurement.
#pragma once

#include "analysis/measurement.h"
#include "model/rounded_model.h"

typedef struct {
    const WeightFormat *format;
    WeightSize size;
    int64_t file_bytes; // 0 if it has no file
    Alignment alignment;
    const int32_t *continuations; // [prompt][max_tokens], with -1 after the end
} WeightTrial;

// The smallest format that has, or could have, a GGUF file, and whose KL is under `max_kl` with 95% confidence. The
// first is the reference, which always qualifies.
int weight_trials_recommend(const WeightTrial *trials, const Measurements *measurements, double max_kl);
