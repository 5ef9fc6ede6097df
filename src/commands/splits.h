// Cuts a job's texts into sets of samples. What is fitted on is never scored.
#pragma once

#include "job/options.h"
#include "model/config.h"
#include "text/samples.h"
#include "text/sources.h"

typedef enum {
    SET_SCORED, // what is reported: windows of --text, as many of each text,
    SET_LONG,   // the same text in spans of --length,
    SET_RECALL, // and fresh recall text
    SET_FIT,    // what the sweep sees: windows or rows of the fit text (for evaluate, one stretch or none),
    SET_FIT_RECALL,
    SET_TUNING, // what --max-kl and an exact sweep measure on: the fit text's next windows
    SET_TUNING_RECALL,
    SET_COUNT,
} Set;

// Of int64_t: the index of the token after each scored window of a text.
GArray *splits_span_ends(const Options *options, GError **error);

// Both are of Source, and `fit` is empty without --fit-text. `tokenizer` may be NULL if none has text.
bool splits_cut(Samples sets[SET_COUNT], const GPtrArray *texts, const GPtrArray *fit, const Tokenizer *tokenizer,
                const ModelConfig *config, const Options *options, GError **error);

// The tokens that evaluate fits on, if the text has them.
static inline int64_t splits_fit_length(const Options *options, const ModelConfig *config) {
    return options->allow_long ? options->fit_length : MIN(options->fit_length, config->rotary.longest);
}

static inline bool options_limit_kl(const Options *options) {
    return options->seeks_safe || options->numbers_set & option_bit(option_find("max-kl", NULL));
}
