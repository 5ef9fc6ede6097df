// Cuts a job's texts into sets of samples. What is fitted on is never scored.
#pragma once

#include "job/options.h"
#include "model/config.h"
#include "text/samples.h"

typedef enum {
    SET_SCORED, // what is reported: windows of --text,
    SET_LONG,   // the same text in spans of --length,
    SET_RECALL, // and fresh recall text
    SET_FIT,    // what the sweep sees: windows or rows of the fit text (for evaluate, one stretch or none),
    SET_FIT_RECALL,
    SET_TUNING, // what --max-kl and an exact sweep measure on: the fit text's next windows
    SET_TUNING_RECALL,
    SET_COUNT,
} Set;

// A text, or ids alone.
typedef struct {
    const char *name;
    GString *text;
    GArray *ids;
} Source;

void source_clear(Source *source);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Source, source_clear)

// With the tokenizer's template, so with BOS where it adds one.
bool source_encode(Source *source, const Tokenizer *tokenizer, GError **error);

// Of int64_t: the index of the token after each scored window.
GArray *splits_span_ends(const Options *options, GError **error);

// `fit` has no text if the job has no --fit-text. `tokenizer` may be NULL if neither has text.
bool splits_cut(Samples sets[SET_COUNT], Source *scored, Source *fit, const Tokenizer *tokenizer,
                const ModelConfig *config, const Options *options, GError **error);

// The tokens that evaluate fits on, if the text has them.
static inline int64_t splits_fit_length(const Options *options, const ModelConfig *config) {
    return options->allow_long ? options->fit_length : MIN(options->fit_length, config->rotary.longest);
}

static inline bool options_limit_kl(const Options *options) {
    return options->seeks_safe || options->numbers_set & option_bit(option_find("max-kl", NULL));
}
