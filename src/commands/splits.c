#include "commands/splits.h"

#include <string.h>

#include "analysis/measurement.h"
#include "base/log.h"
#include "base/random.h"
#include "text/corpus.h"
#include "text/overlap.h"
#include "text/recall.h"

typedef struct {
    Samples *sets;
    const Tokenizer *tokenizer;
    const Options *options;
    const GPtrArray *texts, *fit;      // of Source
    int64_t length, counts[SET_COUNT]; // of a window; and each set's windows, which for the first two are of each text
    int32_t bos;                       // or -1
} Cutter;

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

static int64_t usable_tokens(const Cutter *cutter, const Source *source) {
    return source_length(source, cutter->tokenizer);
}

static const int32_t *ids_at(const Source *source, int64_t first) {
    return (const int32_t *)source->ids->data + first;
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

static void add_window(const Cutter *cutter, Set set, const int32_t *ids, int64_t length) {
    samples_add_windows(&cutter->sets[set], ids, 1, length, cutter->bos);
}

// From the start of each text. Gives the token after them.
static int64_t add_scored_windows(const Cutter *cutter, Set set, int64_t length) {
    for (guint i = 0; i < cutter->texts->len; i++)
        for (int64_t window = 0; window < cutter->counts[set]; window++)
            add_window(cutter, set, ids_at(cutter->texts->pdata[i], window * length), length);
    return cutter->counts[set] * length;
}

// A copy would count twice in the figures of all texts, and narrow their intervals.
static bool check_texts_differ(const Cutter *cutter, GError **error) {
    int64_t length = cutter->counts[SET_SCORED] * cutter->length;
    const int32_t *ids = (const int32_t *)cutter->sets[SET_SCORED].tokens->data;
    g_autoptr(GHashTable) earlier = g_hash_table_new(NULL, NULL);
    for (guint i = 1; i < cutter->texts->len; i++) {
        overlap_add_runs(earlier, ids + (i - 1) * length, length);
        if (overlap_is_copy(earlier, ids + i * length, length))
            return fail_input(error, "the scored windows of %s mostly repeat those of an earlier --text; leave it out",
                              ((Source *)cutter->texts->pdata[i])->name);
    }
    return true;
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

static bool fail_not_held_out(const Cutter *cutter, const char *name, GError **error) {
    if (!cutter->fit->len)
        return fail_input(error,
                          "too little text in %s: what follows the scored windows repeats them, so they would not be "
                          "held out; give more, or another --fit-text",
                          name);
    return fail_input(
        error,
        "part of --fit-text %s is also in the scored windows, which would then not be held out; give another "
        "text, or leave out --fit-text to fit on what follows them",
        name);
}

static bool add_fit_rows(const Cutter *cutter, const GPtrArray *sources, int64_t first, GHashTable *scored,
                         GError **error) {
    for (guint i = 0; i < MIN(sources->len, (guint)cutter->options->rows); i++) {
        const Source *source = sources->pdata[i];
        if (!source->text)
            return fail_input(error, "--rows takes lines of text, which --tokens does not have; add --fit-text");
        if (!samples_add_rows(&cutter->sets[SET_FIT], cutter->tokenizer,
                              first ? line_after(cutter, source, first) : source->text->str,
                              source_share(cutter->options->rows, i, sources->len), error)) {
            g_prefix_error(error, "%s%s: ", source->name, first ? ", after its scored windows" : "");
            return false;
        }
        if (overlap_in_samples(scored, &cutter->sets[SET_FIT]))
            return fail_not_held_out(cutter, source->name, error);
    }
    return true;
}

// The sources take turns, each from its token `first` on. In the scored texts themselves, a window that repeats scored
// ones is passed over.
static bool add_fit_windows(const Cutter *cutter, const GPtrArray *sources, int64_t first, GHashTable *scored,
                            GError **error) {
    int64_t length = cutter->length, wanted = cutter->counts[SET_FIT] + cutter->counts[SET_TUNING];
    g_autofree int64_t *passed = g_new0(int64_t, sources->len);
    for (int64_t window = 0; window < wanted;) {
        guint turn = window % sources->len;
        const Source *source = sources->pdata[turn];
        int64_t start = first + passed[turn]++ * length;
        if (start + length > usable_tokens(cutter, source))
            return fail_not_held_out(cutter, source->name, error);
        if (!overlap_shares_passage(scored, ids_at(source, start), length))
            add_window(cutter, window++ < cutter->counts[SET_FIT] ? SET_FIT : SET_TUNING, ids_at(source, start),
                       length);
        else if (cutter->fit->len)
            return fail_not_held_out(cutter, source->name, error);
    }
    return true;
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

static bool add_spans(const Cutter *cutter, Source *source, const GArray *ends, GError **error) {
    if (!encode_enough(cutter, source, cutter->options->spans * cutter->length, 0, error))
        return false;
    for (guint i = 0; i < ends->len; i++) {
        int64_t end = g_array_index(ends, int64_t, i);
        if (end > usable_tokens(cutter, source))
            return fail_input(error,
                              "--span-ends has %" G_GINT64_FORMAT ", but %s has only %" G_GINT64_FORMAT " tokens", end,
                              source->name, usable_tokens(cutter, source));
        add_window(cutter, SET_SCORED, ids_at(source, end - cutter->length), cutter->length);
    }
    return true;
}

// The first stretch of `wanted` tokens that no window touches; or, if there is none, the longest. Its pieces that
// repeat scored windows are left out.
static void append_unscored(GArray *ids, const Cutter *cutter, const Source *source, const GArray *ends, int64_t wanted,
                            GHashTable *scored) {
    enum { PIECE = 256 };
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
    for (int64_t first = best_first, end = best_first + best_length; first < end; first += PIECE)
        if (!overlap_shares_passage(scored, ids_at(source, first), MIN(PIECE, end - first)))
            g_array_append_vals(ids, ids_at(source, first), MIN(PIECE, end - first));
}

// Both ways, as a small share of either can be a large share of the other.
static bool check_stretch_held_out(const Cutter *cutter, GHashTable *scored, GError **error) {
    g_autoptr(GHashTable) fitted = overlap_runs(&cutter->sets[SET_FIT]);
    return (!overlap_in_samples(scored, &cutter->sets[SET_FIT]) &&
            !overlap_in_samples(fitted, &cutter->sets[SET_SCORED])) ||
           fail_not_held_out(cutter, cutter->options->fit_text, error);
}

// The fit stretch is cut whatever the arms are, so that the tokens' hash does not depend on them.
static bool cut_for_evaluate(Cutter *cutter, int64_t fit_length, GError **error) {
    const GPtrArray *texts = cutter->texts;
    g_autoptr(GArray) ends = splits_span_ends(cutter->options, error);
    if (!ends)
        return false;
    cutter->counts[SET_SCORED] = ends->len;
    for (guint i = 0; i < texts->len; i++)
        if (!add_spans(cutter, texts->pdata[i], ends, error))
            return false;
    g_autoptr(GArray) ids = sources_join_starts(cutter->fit, cutter->tokenizer, fit_length, error);
    if (!ids || !check_texts_differ(cutter, error))
        return false;
    g_autoptr(GHashTable) scored = overlap_runs(&cutter->sets[SET_SCORED]);
    for (guint i = 0; !cutter->fit->len && i < texts->len; i++)
        append_unscored(ids, cutter, texts->pdata[i], ends, source_share(fit_length, i, texts->len), scored);
    if (ids->len)
        add_window(cutter, SET_FIT, (const int32_t *)ids->data, ids->len);
    return !cutter->fit->len || check_stretch_held_out(cutter, scored, error);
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

// The tokens of fit windows that one of so many sources gives.
static int64_t fitted_tokens(const Cutter *cutter, guint index, guint count) {
    return source_share(cutter->counts[SET_FIT] + cutter->counts[SET_TUNING], index, count) * cutter->length;
}

static bool cut_for_calibrate(Cutter *cutter, GError **error) {
    const Options *options = cutter->options;
    const GPtrArray *texts = cutter->texts, *fit = cutter->fit;
    count_windows(cutter);
    int64_t *counts = cutter->counts, long_spans = counts[SET_LONG] * options->spans;
    int64_t least_scored = MAX(counts[SET_SCORED] * cutter->length, counts[SET_LONG] * options->length);
    for (guint i = 0; i < texts->len; i++) {
        int64_t fitted = fit->len ? 0 : fitted_tokens(cutter, i, texts->len);
        if (!encode_enough(cutter, texts->pdata[i], least_scored, fitted, error))
            return false;
        if (long_spans)
            long_spans = MIN(long_spans, (usable_tokens(cutter, texts->pdata[i]) - fitted) / options->length);
    }
    for (guint i = 0; !options->rows && i < fit->len; i++)
        if (!encode_enough(cutter, fit->pdata[i], 0, fitted_tokens(cutter, i, fit->len), error))
            return false;
    counts[SET_LONG] = long_spans;
    int64_t end = add_scored_windows(cutter, SET_SCORED, cutter->length);
    int64_t long_end = add_scored_windows(cutter, SET_LONG, options->length);
    g_autoptr(GHashTable) scored = overlap_runs(&cutter->sets[long_end > end ? SET_LONG : SET_SCORED]);
    return check_texts_differ(cutter, error) &&
           (options->rows ? add_fit_rows : add_fit_windows)(cutter, fit->len ? fit : texts,
                                                            fit->len ? 0 : MAX(end, long_end), scored, error) &&
           add_recall(cutter, error);
}

// Many models name a BOS that their texts never start with, so without a tokenizer the ids must show it.
static int32_t find_bos(const Tokenizer *tokenizer, const Source *source, const ModelConfig *config) {
    if (tokenizer)
        return tokenizer_bos(tokenizer);
    if (source->ids->len && *ids_at(source, 0) == config->start_token)
        return config->start_token;
    log_say("No BOS is put into the windows, as the ids do not start with config.json's bos_token_id.");
    return -1;
}

bool splits_cut(Samples sets[SET_COUNT], const GPtrArray *texts, const GPtrArray *fit, const Tokenizer *tokenizer,
                const ModelConfig *config, const Options *options, GError **error) {
    Cutter cutter = {sets, tokenizer, options, texts, fit, window_length(options->context, options->scored), {0}, -1};
    if (options->command == EXTRACT)
        return cut_for_extract(&cutter, texts->pdata[0], error);
    cutter.bos = find_bos(tokenizer, texts->pdata[0], config);
    if (options->command == CALIBRATE)
        return cut_for_calibrate(&cutter, error);
    return cut_for_evaluate(&cutter, options->command == WEIGHTS ? 0 : splits_fit_length(options, config), error);
}
