#include "commands/splits.h"

#include <string.h>

#include "analysis/measurement.h"
#include "base/log.h"
#include "base/random.h"
#include "text/corpus.h"
#include "text/recall.h"

typedef struct {
    Samples *sets;
    const Tokenizer *tokenizer;
    const Options *options;
    int64_t length, counts[SET_COUNT]; // of a window; and each set's windows
} Cutter;

void source_clear(Source *source) {
    if (source->text)
        g_string_free(source->text, TRUE);
    g_clear_pointer(&source->ids, g_array_unref);
}

bool source_encode(Source *source, const Tokenizer *tokenizer, GError **error) {
    if (!source->ids)
        source->ids = tokenizer_encode(tokenizer, source->text->str, source->text->len, true, error);
    if (!source->ids)
        g_prefix_error(error, "%s: ", source->name);
    return source->ids != NULL;
}

static bool add_span_end(GArray *ends, const char *word, const Options *options, GError **error) {
    gint64 end, length = window_length(options->context, options->scored);
    if (!g_ascii_string_to_signed(word, 10, length, G_MAXINT32, &end, NULL))
        return fail_input(error,
                          "--span-ends has \"%s\", but takes whole numbers from %" G_GINT64_FORMAT
                          " up, as a window is --context + --scored + 1 tokens",
                          word, length);
    for (guint i = 0; i < ends->len; i++)
        if (llabs(g_array_index(ends, int64_t, i) - end) < options->scored)
            return fail_input(error,
                              "--span-ends has %" G_GINT64_FORMAT
                              " and %s, which would score some tokens twice; keep them --scored apart",
                              g_array_index(ends, int64_t, i), word);
    g_array_append_val(ends, end);
    return true;
}

GArray *splits_span_ends(const Options *options, GError **error) {
    g_autoptr(GArray) ends = g_array_new(FALSE, FALSE, sizeof(int64_t));
    int64_t length = window_length(options->context, options->scored);
    for (int64_t span = 1; span <= options->spans; span++)
        g_array_append_vals(ends, &(int64_t){span * length}, 1);
    g_auto(GStrv) words = g_strsplit(options->span_ends ? options->span_ends : "", ",", -1);
    for (char **word = words; *word; word++)
        if (!add_span_end(ends, g_strstrip(*word), options, error))
            return NULL;
    return g_steal_pointer(&ends);
}

static void count_windows(Cutter *cutter) {
    const Options *options = cutter->options;
    int64_t *counts = cutter->counts;
    counts[SET_SCORED] = options->spans;
    double recall = cutter->tokenizer ? options->recall : 0;
    if (recall < options->recall)
        log_say("There is no recall text, as there is no tokenizer.");
    counts[SET_LONG] = options->length && options->length != cutter->length;
    counts[SET_RECALL] = (int64_t)ceil(recall * options->spans);
    counts[SET_FIT_RECALL] = MIN((int64_t)ceil(recall * options->fit_spans - 0.5), MAX(options->fit_spans - 1, 0));
    counts[SET_FIT] = options->fit_spans - counts[SET_FIT_RECALL];
    if (options_limit_kl(options) || options_use(options, "exact")) {
        counts[SET_TUNING] = divide_up(options->fit_spans, 2);
        counts[SET_TUNING_RECALL] = (int64_t)ceil(recall * (double)counts[SET_TUNING]);
    }
}

// Without the tokens that the template puts after the text.
static int64_t usable_tokens(const Cutter *cutter, const Source *source) {
    return (int64_t)source->ids->len - (source->text ? tokenizer_suffix_length(cutter->tokenizer) : 0);
}

static bool encode_enough(const Cutter *cutter, Source *source, int64_t scored, int64_t fitted, GError **error) {
    if (!source_encode(source, cutter->tokenizer, error))
        return false;
    if (usable_tokens(cutter, source) >= scored + fitted)
        return true;
    g_autofree char *parts = scored && fitted
                                 ? g_strdup_printf(" (%" G_GINT64_FORMAT " to score, the rest to fit on)", scored)
                                 : g_strdup("");
    return fail_input(error,
                      "too little text in %s: %" G_GINT64_FORMAT " tokens needed%s, %" G_GINT64_FORMAT
                      " found; give more, or lower --%s",
                      source->name, scored + fitted, parts, usable_tokens(cutter, source),
                      scored > cutter->counts[SET_SCORED] * cutter->length ? "length"
                      : scored                                             ? "spans or --context"
                                                                           : "fit-spans or --context");
}

static void add_window(const Cutter *cutter, Set set, const Source *source, int64_t first, int64_t length) {
    samples_add_windows(&cutter->sets[set], (const int32_t *)source->ids->data + first, 1, length,
                        cutter->tokenizer ? tokenizer_bos(cutter->tokenizer) : -1);
}

// Gives the token after them.
static int64_t add_windows(const Cutter *cutter, Set set, const Source *source, int64_t first, int64_t length) {
    for (int64_t window = 0; window < cutter->counts[set]; window++)
        add_window(cutter, set, source, first + window * length, length);
    return first + cutter->counts[set] * length;
}

// The first line that holds none of the first `tokens`.
static const char *line_after(const Cutter *cutter, const Source *source, size_t tokens) {
    g_autoptr(GString) used = tokenizer_decode(cutter->tokenizer, (const int32_t *)source->ids->data, tokens);
    const char *rest = source->text->str;
    for (const char *line = used->str; *line; line += *line == '\n') {
        line = strchrnul(line, '\n');
        rest = strchrnul(rest, '\n');
        rest += *rest == '\n';
    }
    return rest;
}

// From token `first` of the source on.
static bool add_fit_samples(const Cutter *cutter, const Source *source, int64_t first, GError **error) {
    if (!cutter->options->rows) {
        add_windows(cutter, SET_TUNING, source, add_windows(cutter, SET_FIT, source, first, cutter->length),
                    cutter->length);
        return true;
    }
    if (!source->text)
        return fail_input(error, "--rows takes lines of text, which --tokens does not have; add --fit-text");
    const char *text = first ? line_after(cutter, source, first) : source->text->str;
    if (samples_add_rows(&cutter->sets[SET_FIT], cutter->tokenizer, text, cutter->options->rows, error))
        return true;
    g_prefix_error(error, "%s%s: ", source->name, first ? ", after its scored windows" : "");
    return false;
}

static bool fail_not_held_out(const char *name, GError **error) {
    return fail_input(
        error,
        "part of --fit-text %s is also in the scored windows, which would then not be held out; give another "
        "text, or leave out --fit-text to fit on what follows them",
        name);
}

static bool check_held_out(const Cutter *cutter, const char *name, GError **error) {
    const Samples *sets = cutter->sets;
    const Samples *scored = &sets[sets[SET_LONG].tokens->len > sets[SET_SCORED].tokens->len ? SET_LONG : SET_SCORED];
    return (!samples_overlap(&sets[SET_FIT], scored) && !samples_overlap(&sets[SET_TUNING], scored)) ||
           fail_not_held_out(name, error);
}

static bool add_recall(const Cutter *cutter, GError **error) {
    const Set sets[] = {SET_RECALL, SET_FIT_RECALL, SET_TUNING_RECALL};
    for (size_t i = 0; i < G_N_ELEMENTS(sets); i++)
        if (!recall_add_windows(&cutter->sets[sets[i]], cutter->tokenizer, cutter->counts[sets[i]],
                                cutter->options->context, cutter->length,
                                random_key(random_key(cutter->options->seed, DRAWS_RECALL), sets[i]), error))
            return false;
    return true;
}

static bool add_spans(Cutter *cutter, Source *source, const GArray *ends, GError **error) {
    cutter->counts[SET_SCORED] = ends->len;
    if (!encode_enough(cutter, source, cutter->options->spans * cutter->length, 0, error))
        return false;
    for (guint i = 0; i < ends->len; i++) {
        int64_t end = g_array_index(ends, int64_t, i);
        if (end > usable_tokens(cutter, source))
            return fail_input(error,
                              "--span-ends has %" G_GINT64_FORMAT ", but %s has only %" G_GINT64_FORMAT " tokens", end,
                              source->name, usable_tokens(cutter, source));
        add_window(cutter, SET_SCORED, source, end - cutter->length, cutter->length);
    }
    return true;
}

// The first stretch of `wanted` tokens that no window touches; or, if there is none, the longest.
static void add_unscored(const Cutter *cutter, const Source *source, const GArray *ends, int64_t wanted) {
    int64_t best_first = 0, best_length = 0;
    for (guint i = 0; i <= ends->len; i++) {
        int64_t first = i ? g_array_index(ends, int64_t, i - 1) : 0;
        int64_t length = MIN(wanted, usable_tokens(cutter, source) - first);
        for (guint j = 0; j < ends->len; j++)
            if (g_array_index(ends, int64_t, j) > first)
                length = MIN(length, g_array_index(ends, int64_t, j) - cutter->length - first);
        best_first = length > best_length || (length == best_length && first < best_first) ? first : best_first;
        best_length = MAX(length, best_length);
    }
    if (best_length > 0)
        add_window(cutter, SET_FIT, source, best_first, best_length);
}

// The stretch is compared in pieces, as a small share of it can be a large share of what is scored.
static bool add_fit_stretch(const Cutter *cutter, Source *fit, int64_t wanted, GError **error) {
    enum { PIECE = 256 };
    if (!encode_enough(cutter, fit, 0, 0, error))
        return false;
    int64_t length = MIN(wanted, usable_tokens(cutter, fit));
    if (length > 0)
        add_window(cutter, SET_FIT, fit, 0, length);
    g_auto(Samples) pieces = samples_new();
    samples_add_windows(&pieces, (const int32_t *)fit->ids->data, length / PIECE, PIECE, -1);
    const Samples *scored = &cutter->sets[SET_SCORED];
    return samples_overlap(&pieces, scored) || samples_overlap(scored, &cutter->sets[SET_FIT])
               ? fail_not_held_out(fit->name, error)
               : check_held_out(cutter, fit->name, error);
}

// The fit stretch is cut whatever the arms are, so that the tokens' hash does not depend on them.
static bool cut_for_evaluate(Cutter *cutter, Source *scored, Source *fit, int64_t fit_length, GError **error) {
    g_autoptr(GArray) ends = splits_span_ends(cutter->options, error);
    if (!ends || !add_spans(cutter, scored, ends, error))
        return false;
    if (fit->text)
        return add_fit_stretch(cutter, fit, fit_length, error);
    add_unscored(cutter, scored, ends, fit_length);
    return true;
}

// As a tokenizer truncates: what its template puts after the text stays. Ids are taken as they are.
static bool cut_for_extract(const Cutter *cutter, Source *source, GError **error) {
    if (!source->ids && corpus_is_wikitext(source->name))
        corpus_join_rows(source->text);
    if (!source_encode(source, cutter->tokenizer, error))
        return false;
    GArray *ids = source->ids;
    int64_t length = cutter->options->length, usable = usable_tokens(cutter, source), excess = ids->len - length;
    if (usable <= 0 || (source->text && source->text->len == 0))
        return fail_input(error, "%s is empty", source->name);
    if (excess < 0)
        log_say("%s has only %u tokens; all are read.", source->name, ids->len);
    else
        g_array_remove_range(ids, MAX(usable - excess, 0), excess);
    samples_add_windows(&cutter->sets[SET_SCORED], (const int32_t *)ids->data, 1, ids->len, -1);
    return true;
}

bool splits_cut(Samples sets[SET_COUNT], Source *scored, Source *fit, const Tokenizer *tokenizer,
                const ModelConfig *config, const Options *options, GError **error) {
    Cutter cutter = {sets, tokenizer, options, window_length(options->context, options->scored), {0}};
    if (options->command == EXTRACT)
        return cut_for_extract(&cutter, scored, error);
    if (options->command == WEIGHTS)
        return cut_for_evaluate(&cutter, scored, fit, 0, error);
    if (options->command == EVALUATE)
        return cut_for_evaluate(&cutter, scored, fit, splits_fit_length(options, config), error);
    count_windows(&cutter);
    int64_t *counts = cutter.counts, fitted = (counts[SET_FIT] + counts[SET_TUNING]) * cutter.length;
    int64_t least_scored = MAX(counts[SET_SCORED] * cutter.length, counts[SET_LONG] * options->length);
    if (!encode_enough(&cutter, scored, least_scored, fit->text ? 0 : fitted, error))
        return false;
    if (counts[SET_LONG])
        counts[SET_LONG] =
            MIN(options->spans, (usable_tokens(&cutter, scored) - (fit->text ? 0 : fitted)) / options->length);
    int64_t end = add_windows(&cutter, SET_SCORED, scored, 0, cutter.length);
    int64_t long_end = add_windows(&cutter, SET_LONG, scored, 0, options->length);
    if (!fit->text)
        return add_fit_samples(&cutter, scored, MAX(end, long_end), error) && add_recall(&cutter, error);
    return (options->rows || encode_enough(&cutter, fit, 0, fitted, error)) &&
           add_fit_samples(&cutter, fit, 0, error) && check_held_out(&cutter, fit->name, error) &&
           add_recall(&cutter, error);
}
