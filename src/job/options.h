// The commands and their options. One table drives flags, job files, help and the saved job.
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef enum {
    CALIBRATE,
    EVALUATE,
    ALLOCATE,
    EXPORT,
    EXTRACT,
    WEIGHTS,
    SIZE,
    GENERATE,
    SHOW,
    TOKENIZE,
    FETCH,
    SELFTEST,
    COMMAND_COUNT
} Command;

typedef struct {
    const char *name, *operand, *help;
} CommandInfo;

extern const CommandInfo command_table[COMMAND_COUNT];

// What is not given and has no default is NULL or 0.
typedef struct {
    Command command;
    char *folder;
    char *model, *tokenizer, *rope_scaling, *weights;
    bool allow_long, smoke;
    char *text, *tokens, *tokens_hash, *span_ends, *fit_text;
    int spans, context, scored, fit_spans, fit_length, rows, length, seed;
    char *sensitivity, *arms, *formats, *plugin, *layers, *heads;
    double bits, max_kl, memory, threshold, recall;
    int batch, sinks, recent;
    bool save_samples, npz, skip_gguf;
    char *prompts, *prompt, *arm;
    int max_tokens, top_k;
    double temperature;
    char *engine;
    double safe_kl;
    bool any_kernels, head_scales;
    char *device, *precision, *out, *scratch;
    int threads;
    double rank_memory, save_every;
    bool force, quiet, help, version;
    bool command_given;
    bool seeks_safe;      // --engine has no budget, so `max_kl` follows from --safe-kl
    uint64_t repeated;    // a bit for each flag whose earlier value a later one replaced
    uint64_t numbers_set; // a bit for each row of the table
} Options;

typedef enum {
    OPTION_SWITCH,
    OPTION_COUNT,  // a whole number from 1 up
    OPTION_AMOUNT, // a whole number from 0 up
    OPTION_NUMBER, // from 0 up
    OPTION_BYTES,  // with an optional unit
    OPTION_TEXT,
    OPTION_CHOICE, // one of the placeholder's words
    OPTION_PATH,   // the last four hold paths, which in a job file start from its folder
    OPTION_CORPUS,
    OPTION_MODEL,
    OPTION_ARMS,
} OptionKind;

typedef struct {
    const char *name;
    OptionKind kind;
    size_t offset;
    unsigned commands; // a bit for each that takes it
    const char *placeholder, *fallback, *help;
    const char *methods; // the values of --sensitivity that use it, if not all
    int rivalry;         // options that share a number other than 0 stand in for each other
    bool is_list;        // its items have commas between them
    bool unsaved;        // it cannot change a result
} Option;

extern const Option option_table[]; // ends with a NULL name

// Also takes underscores for dashes.
const Option *option_find(const char *name, GError **error);

static inline uint64_t option_bit(const Option *option) {
    return (uint64_t)1 << (option - option_table);
}

static inline bool option_applies(const Option *option, Command command) {
    return option->commands >> command & 1;
}

bool option_suits_method(const Option *option, const Options *options);

bool option_set(Options *options, const Option *option, const char *value, GError **error);

// NULL if it is not set.
char *option_get(const Options *options, const Option *option);

static inline bool options_use(const Options *options, const char *method) {
    return options->command == CALIBRATE && g_strcmp0(options->sensitivity, method) == 0;
}

// Says so if the option has another value than its default.
void options_note_unused(const Options *options, const char *name, const char *reason);

void options_clear(Options *options);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Options, options_clear)
