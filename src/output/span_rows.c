#include "output/span_rows.h"

#include "base/file.h"
#include "output/arm_results.h"

enum { GIB_BITS = 30 };

void results_add_span_rows(Results *results, const Measurements *all, const GArray *ends) {
    int32_t *stored_ends =
        results_add_numbers(results, "/scores/span_ends", ELEMENT_I32, "tokens", DIMENSIONS({"span", all->spans}));
    json_int_t context = all->context, scored = all->scored;
    GString *lines = g_string_new(NULL);
    for (int64_t span = 0; span < all->spans; span++) {
        stored_ends[span] = (int32_t)g_array_index(ends, int64_t, span % spans_of_a_text(all));
        for (const Measurement *arm = all->arms; arm < all->arms + all->count; arm++) {
            g_autoptr(json_t) row =
                json_pack("{si sI sI ss sf}", "span", stored_ends[span], "ctx", context, "scored", scored, "arm",
                          arm->arm->name, "bits", arm_bits(arm->arm, window_length(context, scored)));
            if (all->texts)
                json_object_set_new(row, "text", json_string(all->texts[span / spans_of_a_text(all)]));
            json_set_figures(row, figures_of(arm->scores + span * scored, scored), arm->precision);
            json_object_set_new(row, "wall_s", json_real(arm->costs[span].seconds));
            json_object_set_new(row, "peak_gib", json_real(ldexp(arm->costs[span].peak_bytes, -GIB_BITS)));
            g_autofree char *line = json_dumps(row, JSON_REAL_PRECISION(DBL_DIG));
            g_string_append_printf(lines, "%s\n", line);
        }
    }
    results_add_file(results, "results.jsonl", g_string_free_to_bytes(lines));
}

// Fills [arm][span].
static bool read_costs(TaskCost *costs, const char *folder, int64_t arms, int64_t spans, GError **error) {
    g_autofree char *path = g_build_filename(folder, "results.jsonl", NULL), *text = file_text_or_empty(path);
    g_auto(GStrv) lines = g_strsplit(g_strchomp(text), "\n", -1);
    bool whole = g_strv_length(lines) == arms * spans;
    for (int64_t i = 0; whole && i < arms * spans; i++) {
        g_autoptr(json_t) row = json_parse(lines[i], strlen(lines[i]), 0, &(json_error_t){0});
        TaskCost cost = {json_member_number(row, "wall_s"), ldexp(json_member_number(row, "peak_gib"), GIB_BITS)};
        whole = isfinite(cost.seconds + cost.peak_bytes);
        costs[i % arms * spans + i / arms] = cost;
    }
    return whole || fail_input(error, "%s lacks rows that summary.json implies", path);
}

bool span_rows_read(Measurements *all, const bool *wanted, const char *folder, const json_t *summary, GError **error) {
    const json_t *entries = json_object_get(summary, "arms");
    int64_t count = (int64_t)json_array_size(entries), tokens = all->spans * all->scored;
    g_autofree TokenScore *scores = g_new0(TokenScore, count * tokens);
    g_autofree TaskCost *costs = g_new0(TaskCost, count * all->spans);
    if (!token_scores_read(scores, folder, count * tokens, error) ||
        !read_costs(costs, folder, count, all->spans, error))
        return false;
    for (int64_t stored = 0; stored < count; stored++) {
        const json_t *entry = json_array_get(entries, stored);
        NumberType precision = precision_by_name(json_member_text(entry, "precision", ""));
        for (int i = 0; i < all->count; i++)
            if (wanted[i] && g_str_equal(all->arms[i].arm->name, json_member_text(entry, "arm", "")))
                measurement_fill(&all->arms[i], all, scores + stored * tokens, costs + stored * all->spans, precision);
    }
    return true;
}
