// Token sequences that each run by themselves: windows of a text, or its long lines.
#pragma once

#include "text/tokenizer.h"

typedef struct {
    GArray *tokens; // int32_t, one sample after another
    GArray *starts; // int64_t, with one more at the end
} Samples;

// A view of some consecutive samples.
typedef struct {
    const int32_t *tokens; // of all samples
    const int64_t *starts; // [count + 1]
    int64_t count;
} Batch;

Samples samples_new(void);
void samples_clear(Samples *samples);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Samples, samples_clear)

static inline int64_t samples_count(const Samples *samples) {
    return (int64_t)samples->starts->len - 1;
}

static inline Batch samples_batch(const Samples *samples, int64_t first, int64_t count) {
    return (Batch){(const int32_t *)samples->tokens->data, &g_array_index(samples->starts, int64_t, first), count};
}

static inline const int32_t *batch_sample(Batch batch, int64_t sample) {
    return batch.tokens + batch.starts[sample];
}

static inline int64_t batch_length(Batch batch, int64_t sample) {
    return batch.starts[sample + 1] - batch.starts[sample];
}

// Adds `count` consecutive windows of `ids`. A `bos` other than -1 replaces the first token of each.
void samples_add_windows(Samples *samples, const int32_t *ids, int64_t count, int64_t length, int32_t bos);

// Takes the first `count` lines longer than 200 characters, and adds those of at least 32 tokens, cut to 512.
bool samples_add_rows(Samples *samples, const Tokenizer *tokenizer, const char *text, int64_t count, GError **error);
