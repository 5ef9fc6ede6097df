// The Unigram model, which cuts a word into the tokens whose scores have the largest sum.
#pragma once

#include "text/vocabulary.h"

typedef struct Unigram Unigram;

// Fills `vocabulary`, which must outlive the model.
Unigram *unigram_read(Vocabulary *vocabulary, const TokenizerFile *file, GError **error);
void unigram_free(Unigram *unigram);

// Scratch for one thread. It appends int32_t to `ids`.
typedef struct UnigramEncoder UnigramEncoder;

UnigramEncoder *unigram_encoder_new(const Unigram *unigram, GArray *ids);
void unigram_encoder_free(UnigramEncoder *encoder);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(UnigramEncoder, unigram_encoder_free)

// A WordSink, whose context is a UnigramEncoder.
void unigram_encode_word(void *context, Span word);
