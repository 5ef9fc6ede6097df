#include "output/arm_results.h"

#include "cache/engines.h"
#include "output/results_file.h"

typedef struct {
    const char *name, *units;
    size_t offset;
} Column;

static const Column figure_columns[] = {
    {"mean_kl", "nats", offsetof(Figures, mean_kl)}, {"kl_low", "nats", offsetof(Figures, kl_low)},
    {"kl_high", "nats", offsetof(Figures, kl_high)}, {"median_kl", "nats", offsetof(Figures, median_kl)},
    {"p99_kl", "nats", offsetof(Figures, p99_kl)},   {"top1", "share", offsetof(Figures, top1)},
    {"ppl", "perplexity", offsetof(Figures, ppl)},
};

static const Column token_columns[] = {
    {"kl", "nats", offsetof(TokenScore, kl)},
    {"nll", "nats", offsetof(TokenScore, nll)},
    {"top1", "0 or 1", offsetof(TokenScore, top1)},
};

enum { POSITION_BINS = 4 };

#define FOR_COLUMNS(columns)                                                                                           \
    for (const Column *column = (columns); column < (columns) + G_N_ELEMENTS(columns); column++)

void json_set_figures(json_t *object, Figures figures, NumberType precision) {
    FOR_COLUMNS(figure_columns)
        json_object_set_new(object, column->name, json_figure(G_STRUCT_MEMBER(double, &figures, column->offset)));
    json_object_set_new(object, "precision", json_string(type_name(precision)));
}

static void add_text_figures(Results *results, const char *group, const Measurements *all) {
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    for (char **text = all->texts; *text; text++)
        g_ptr_array_add(names, *text);
    g_autofree char *names_path = g_strconcat(group, "/texts/names", NULL),
                    *spans_path = g_strconcat(group, "/scores/texts", NULL);
    results_add_texts(results, names_path, "text", names);
    int32_t *numbers = results_add_numbers(results, spans_path, ELEMENT_I32, "index", DIMENSIONS({"span", all->spans}));
    for (int64_t span = 0; span < all->spans; span++)
        numbers[span] = (int32_t)(span / spans_of_a_text(all));
    int count = all->count * (int)names->len;
    g_autofree Figures *figures = g_new(Figures, count);
    for (int i = 0; i < count; i++)
        figures[i] = measurement_of_text(all, &all->arms[i / names->len], i % (int)names->len);
    FOR_COLUMNS(figure_columns) {
        g_autofree char *path = g_strconcat(group, "/texts/", column->name, NULL);
        double *values = results_add_numbers(results, path, ELEMENT_F64, column->units,
                                             DIMENSIONS({"arm", all->count}, {"text", names->len}));
        for (int i = 0; i < count; i++)
            values[i] = G_STRUCT_MEMBER(double, &figures[i], column->offset);
    }
}

void results_add_scores(Results *results, const char *group, const Measurements *all) {
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    for (int i = 0; i < all->count; i++)
        g_ptr_array_add(names, all->arms[i].arm->name);
    g_autofree char *names_path = g_strconcat(group, "/arms/names", NULL),
                    *tokens_path = g_strconcat(group, "/scores/tokens", NULL);
    results_add_texts(results, names_path, "arm", names);
    memcpy(results_add_numbers(results, tokens_path, ELEMENT_I32, "token id",
                               DIMENSIONS({"span", all->spans}, {"token", window_length(all->context, all->scored)})),
           all->windows->tokens->data, all->windows->tokens->len * sizeof(int32_t));
    FOR_COLUMNS(figure_columns) {
        g_autofree char *path = g_strconcat(group, "/arms/", column->name, NULL);
        double *values =
            results_add_numbers(results, path, ELEMENT_F64, column->units, DIMENSIONS({"arm", all->count}));
        for (int i = 0; i < all->count; i++)
            values[i] = G_STRUCT_MEMBER(double, &all->arms[i].figures, column->offset);
    }
    FOR_COLUMNS(token_columns) {
        g_autofree char *path = g_strconcat(group, "/scores/", column->name, NULL);
        float *values =
            results_add_numbers(results, path, ELEMENT_F32, column->units,
                                DIMENSIONS({"arm", all->count}, {"span", all->spans}, {"position", all->scored}));
        for (int i = 0; i < all->count; i++)
            for (int64_t token = 0; token < all->spans * all->scored; token++)
                *values++ = G_STRUCT_MEMBER(float, &all->arms[i].scores[token], column->offset);
    }
    if (all->texts)
        add_text_figures(results, group, all);
}

// An entry of the summary's `arms` with what follows from the arm alone, for sequences of that length.
static json_t *add_arm(Results *results, const Arm *arm, int64_t served_length) {
    if (!json_object_get(results->summary, "arms"))
        json_object_set_new(results->summary, "arms", json_array());
    json_object_set_new(results->summary, "served_length", json_integer(served_length));
    json_t *entry =
        json_pack("{ss sf sI sI ss* ss*}", "arm", arm->name, "bits", arm_bits(arm, served_length), "bytes",
                  (json_int_t)arm_bytes(arm, served_length), "fixed_bytes", (json_int_t)arm_fixed_bytes(arm), "engines",
                  engines_that_load(arm), "setting", arm->setting);
    json_array_append_new(json_object_get(results->summary, "arms"), entry);
    return entry;
}

void results_add_prediction(Results *results, const Arm *arm, int64_t served_length, double kl, int64_t length) {
    json_object_update_new(add_arm(results, arm, served_length),
                           json_pack("{sf sI}", "predicted_kl", kl, "length", (json_int_t)length));
}

static json_t *kl_by_position(const Measurements *all, const Measurement *arm) {
    json_t *bins = json_array();
    for (int64_t bin = 0, count = MIN(POSITION_BINS, all->scored); bin < count; bin++) {
        int64_t first = all->scored * bin / count, end = all->scored * (bin + 1) / count;
        json_array_append_new(bins, json_pack("{sI sI sf}", "first", (json_int_t)all->context + first, "last",
                                              (json_int_t)all->context + end - 1, "mean_kl",
                                              measurement_kl_between(all, arm, first, end)));
    }
    return bins;
}

static json_t *figures_by_text(const Measurements *all, const Measurement *arm) {
    json_t *texts = json_array();
    for (int text = 0; all->texts[text]; text++) {
        json_t *entry = json_pack("{ss sI}", "text", all->texts[text], "spans", (json_int_t)spans_of_a_text(all));
        json_set_figures(entry, measurement_of_text(all, arm, text), arm->precision);
        json_array_append_new(texts, entry);
    }
    return texts;
}

void json_set_measurement(json_t *entry, const Measurements *all, const Measurement *arm) {
    json_set_figures(entry, arm->figures, arm->precision);
    if (!isnan(arm->predicted_kl))
        json_object_set_new(entry, "predicted_kl", json_real(arm->predicted_kl));
    json_object_update_new(entry,
                           json_pack("{sI sI sI so}", "length", (json_int_t)window_length(all->context, all->scored),
                                     "spans", (json_int_t)all->spans, "scored", (json_int_t)all->scored,
                                     "kl_by_position", kl_by_position(all, arm)));
    if (all->texts)
        json_object_set_new(entry, "texts", figures_by_text(all, arm));
}

void results_add_measurements(Results *results, const char *group, const Measurements *all, int64_t served_length) {
    g_autofree char *path = g_strconcat(group, "/arms/bits", NULL);
    double *bits = results_add_numbers(results, path, ELEMENT_F64, "bits per value", DIMENSIONS({"arm", all->count}));
    for (const Measurement *arm = all->arms; arm < all->arms + all->count; arm++) {
        json_t *entry = add_arm(results, arm->arm, served_length);
        *bits++ = arm_bits(arm->arm, served_length);
        json_set_measurement(entry, all, arm);
    }
    results_add_scores(results, group, all);
}

void results_add_recall(Results *results, const Measurements *all) {
    for (int i = 0; i < all->count; i++)
        json_object_update_new(json_array_get(json_object_get(results->summary, "arms"), i),
                               json_pack("{sf so}", "recall_kl", all->arms[i].figures.mean_kl, "recall_kl_high",
                                         json_figure(all->arms[i].figures.kl_high)));
    results_add_scores(results, "/recall", all);
}

void results_add_differences(Results *results, const Measurements *all) {
    json_t *pairs = json_array();
    Difference *stored =
        results_add_numbers(results, "/arms/kl_differences", ELEMENT_F64, "nats",
                            DIMENSIONS({"arm", all->count}, {"less arm", all->count}, {"mean, low, high", 3}));
    for (int i = 0; i < all->count; i++)
        for (int j = 0; j < all->count; j++, stored++) {
            *stored = difference_of(all->arms[i].scores, all->arms[j].scores, all->spans * all->scored);
            if (i > 0 && j > 0 && (stored->kl > 0 || (stored->kl == 0 && i > j)))
                json_array_append_new(pairs, json_pack("{ss ss sf so so}", "arm", all->arms[i].arm->name, "less",
                                                       all->arms[j].arm->name, "kl", stored->kl, "low",
                                                       json_figure(stored->low), "high", json_figure(stored->high)));
        }
    json_object_set_new(results->summary, "kl_differences", pairs);
}

bool token_scores_read(TokenScore *scores, const char *folder, int64_t count, GError **error) {
    g_autofree char *file = g_build_filename(folder, "results.h5", NULL);
    g_autofree float *values = g_new0(float, count);
    FOR_COLUMNS(token_columns) {
        g_autofree char *path = g_strconcat("/scores/", column->name, NULL);
        if (!results_file_read(values, file, path, ELEMENT_F32, count, error))
            return false;
        for (int64_t i = 0; i < count; i++)
            G_STRUCT_MEMBER(float, &scores[i], column->offset) = values[i];
    }
    return true;
}
