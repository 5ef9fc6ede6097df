// What `weights` has each format continue: prompts, then short English checks. A model wrote the built-in ones.
#pragma once

#include "text/samples.h"

typedef struct {
    const char *skill, *prompt;
    const char *answers; // a regular expression of words, or NULL if only a reader can judge
} EnglishCheck;

enum { CHECK_COUNT = 6 };
extern const EnglishCheck english_checks[CHECK_COUNT];

// Whether the first sentence of the continuation has one of the answers.
bool english_check_passes(const EnglishCheck *check, const char *continuation);

// A file's records, or the built-in prompts if `path` is NULL; then the checks' prompts.
GStrv prompts_read(const char *path, GError **error);

// Each with what the tokenizer puts before a text, and without what it puts after.
bool prompts_encode(Samples *samples, GStrv prompts, const Tokenizer *tokenizer, GError **error);
