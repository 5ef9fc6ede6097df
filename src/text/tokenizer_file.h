// The content of a tokenizer.json. Its two long lists bypass Jansson, whose tree costs more than encoding a corpus.
#pragma once

#include "base/json.h"
#include "text/unicode.h"

enum { MAX_ID = 1 << 22, MAX_MERGES = 1 << 22, MAX_ADDED_TOKENS = 1 << 18 };

// Of a token that is searched for at every byte of a text, or cut at each of its own.
enum { MAX_TOKEN_BYTES = 1024 };

// A member of an added token that only kvcal's own readers set.
#define FIXED_ID "kvcal_id"

typedef struct {
    Span text;
    int32_t id;
} VocabularyEntry;

typedef struct {
    Span left, right; // not checked to be UTF-8
    uint32_t rank;    // from 1; the lowest merges first, and then the leftmost
} MergeRule;

typedef struct {
    json_t *root;            // all but the two lists; it and its "model" lack their null members
    GArray *entries;         // VocabularyEntry; NULL unless model.vocab is an object or an array
    GArray *scores;          // double, by id; NULL unless model.vocab is an array
    GArray *merges;          // MergeRule; NULL unless model.merges is an array
    GBytes *bytes;           // the spans point into this
    GStringChunk *unescaped; // or into this
} TokenizerFile;

TokenizerFile tokenizer_file_new(GBytes *bytes);

// Errors here and in the stages leave it to the caller to name the path.
bool tokenizer_file_parse(TokenizerFile *file, GError **error);
void tokenizer_file_clear(TokenizerFile *file);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(TokenizerFile, tokenizer_file_clear)

enum { MAX_STEPS = 64 };

// Calls `add` on each step of root[key], in order. A step of type Sequence lists more steps under `list_key`.
typedef bool StepReader(void *stage, json_t *step, const char *type, GError **error);
bool steps_read(json_t *root, const char *key, const char *list_key, StepReader *add, void *stage, GError **error);

// json_unpack, with an error that names `what`.
bool fields_read(json_t *object, const char *what, GError **error, const char *format, ...);

// A member that must be a string of one character.
bool field_read_character(Span *character, json_t *step, const char *key, GError **error);

// What a Metaspace step says, as a pre-tokenizer or as a decoder.
typedef struct {
    Span mark; // stands for a space
    enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend;
    int split;
} Metaspace;

bool metaspace_read(Metaspace *metaspace, json_t *step, GError **error);
