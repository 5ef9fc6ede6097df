#include "text/samples.h"

#include <string.h>

#include "text/sources.h"

enum { ROW_CHARACTERS = 200, ROW_TOKENS_MIN = 32, ROW_TOKENS_MAX = 512 };

Samples samples_new(void) {
    Samples samples = {g_array_new(FALSE, FALSE, sizeof(int32_t)), g_array_new(FALSE, TRUE, sizeof(int64_t))};
    g_array_set_size(samples.starts, 1);
    return samples;
}

void samples_clear(Samples *samples) {
    g_clear_pointer(&samples->tokens, g_array_unref);
    g_clear_pointer(&samples->starts, g_array_unref);
}

static int32_t *add(Samples *samples, const int32_t *ids, int64_t length) {
    g_array_append_vals(samples->tokens, ids, length);
    int64_t end = samples->tokens->len;
    g_array_append_val(samples->starts, end);
    return &g_array_index(samples->tokens, int32_t, end - length);
}

void samples_add_windows(Samples *samples, const int32_t *ids, int64_t count, int64_t length, int32_t bos) {
    for (int64_t window = 0; window < count; window++) {
        int32_t *added = add(samples, ids + window * length, length);
        if (bos >= 0)
            added[0] = bos;
    }
}

// Without the white space at its ends.
static int64_t count_characters(const char *line, const char *end) {
    int64_t seen = 0, counted = 0;
    for (; line < end; line = g_utf8_next_char(line)) {
        bool space = g_unichar_isspace(g_utf8_get_char(line));
        seen += seen || !space;
        counted = space ? counted : seen;
    }
    return counted;
}

bool samples_add_rows(Samples *samples, const Tokenizer *tokenizer, const char *text, int64_t count, GError **error) {
    int64_t found = 0;
    for (const char *line = text, *end; *line && found < count; line = end) {
        end = strchrnul(line, '\n');
        end += *end == '\n';
        if (count_characters(line, end) <= ROW_CHARACTERS)
            continue;
        found++;
        g_autoptr(GArray) ids = text_encode(tokenizer, line, end - line, error);
        if (!ids)
            return false;
        if (ids->len > ROW_TOKENS_MAX)
            g_array_remove_range(ids, ROW_TOKENS_MAX - tokenizer_suffix_length(tokenizer), ids->len - ROW_TOKENS_MAX);
        if (ids->len >= ROW_TOKENS_MIN)
            add(samples, (const int32_t *)ids->data, ids->len);
    }
    if (found < count)
        return fail_input(error,
                          "too little text: --rows needs %" G_GINT64_FORMAT
                          " lines longer than %d characters, found %" G_GINT64_FORMAT,
                          count, ROW_CHARACTERS, found);
    return samples_count(samples) > 0 ||
           fail_input(error, "too little text: each of the rows has fewer than the %d tokens needed", ROW_TOKENS_MIN);
}
