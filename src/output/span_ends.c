#include "output/span_ends.h"

void results_add_span_ends(Results *results, const GArray *ends) {
    int32_t *stored =
        results_add_numbers(results, "/scores/span_ends", ELEMENT_I32, "tokens", DIMENSIONS({"span", ends->len}));
    for (guint span = 0; span < ends->len; span++)
        stored[span] = (int32_t)g_array_index(ends, int64_t, span);

    GBytes *file = g_hash_table_lookup(results->files, "results.jsonl");
    g_autofree char *text = g_strndup(g_bytes_get_data(file, NULL), g_bytes_get_size(file));
    g_auto(GStrv) rows = g_strsplit(g_strchomp(text), "\n", -1);
    GString *lines = g_string_new(NULL);
    for (guint i = 0, rows_of_span = g_strv_length(rows) / ends->len; rows[i]; i++) {
        g_autoptr(json_t) row = json_loads(rows[i], 0, NULL);
        json_object_set_new(row, "span", json_integer(stored[i / rows_of_span]));
        g_autofree char *line = json_dumps(row, JSON_REAL_PRECISION(DBL_DIG));
        g_string_append_printf(lines, "%s\n", line);
    }
    results_add_file(results, "results.jsonl", g_string_free_to_bytes(lines));
}
