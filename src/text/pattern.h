// The strings and regular expressions that a tokenizer splits at or replaces.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/json.h"
#include "text/unicode.h"

typedef pcre2_code Pattern;

Pattern *pattern_literal(Span text, GError **error);
Pattern *pattern_regex(Span oniguruma, GError **error);
// The "pattern" member of a Split or Replace step.
Pattern *pattern_read(json_t *step, GError **error);
void pattern_free(Pattern *pattern);

// Scratch and limits for one thread's work on a text. Once a limit is passed, searches find nothing.
typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *limits;
    size_t room; // the bytes that steps may still add to the text
    uint64_t searches;
    double seconds, deadline; // of the thread's CPU time
    int failure;              // 0, PCRE2's code, or a positive one of our own
} Matcher;

Matcher matcher_make(size_t text_size);
void matcher_clear(Matcher *matcher);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Matcher, matcher_clear)
bool matcher_check(const Matcher *matcher, GError **error);

// Whether a step may put `after` bytes in the place of `before`. Steps that each double a text would fill any memory.
bool matcher_allows(Matcher *matcher, size_t before, size_t after);

typedef struct {
    size_t start, end;
    bool found;
} Match;

// Moves `match`, which starts zeroed, on to the next match in `text`.
bool pattern_next(const Pattern *pattern, Matcher *matcher, Span text, Match *match);

void pattern_replace(GString *out, const Pattern *pattern, Matcher *matcher, Span text, Span replacement);
