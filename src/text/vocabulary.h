// A model's tokens, by text and by id.
#pragma once

#include "text/tokenizer_file.h"

enum { NO_TOKEN = -1 };

typedef struct {
    Span *texts; // [id_limit]; an id that no token has holds NULL
    int32_t id_limit, count;
    char *characters; // what `texts` point into
    struct VocabularySlot *slots;
    int slot_bits;
} Vocabulary;

// `entries` holds VocabularyEntry. Clear the vocabulary even after a failure.
bool vocabulary_build(Vocabulary *vocabulary, const GArray *entries, GError **error);
void vocabulary_clear(Vocabulary *vocabulary);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Vocabulary, vocabulary_clear)

// Takes any bytes.
int32_t vocabulary_find(const Vocabulary *vocabulary, Span text);

// The tokens such as <0x0A>; all are NO_TOKEN unless `wanted`.
void vocabulary_find_bytes(int32_t ids[256], const Vocabulary *vocabulary, bool wanted);

// Takes any id.
static inline Span vocabulary_text(const Vocabulary *vocabulary, int32_t id) {
    return id >= 0 && id < vocabulary->id_limit ? vocabulary->texts[id] : (Span){0};
}

// Stirs `value` into `hash`. The top bits of the result are the good ones.
static inline uint64_t hash_step(uint64_t hash, uint64_t value) {
    return ((hash << 5 | hash >> 59) ^ value) * 0x9E3779B97F4A7C15U;
}
