#include "text/corpus.h"

#include <string.h>

#include "base/file.h"
#include "hub/hub.h"

static const char WIKITEXT[] = "wikitext-2:";

extern const char builtin_text[];
__asm__(".pushsection .rodata\n"
        "builtin_text: .incbin \"" BUILTIN_TEXT_PATH "\"\n"
        ".byte 0\n"
        ".popsection");

bool corpus_is_path(const char *source) {
    return !g_str_equal(source, "builtin") && !corpus_is_wikitext(source);
}

bool corpus_is_wikitext(const char *source) {
    return g_str_has_prefix(source, WIKITEXT);
}

static GString *decode(GBytes *bytes, const char *source, GError **error) {
    size_t size, good = 0, written = 0;
    const char *raw = g_bytes_get_data(bytes, &size);
    bool is_utf16 = size >= 2 && (memcmp(raw, "\xFF\xFE", 2) == 0 || memcmp(raw, "\xFE\xFF", 2) == 0);
    g_autofree char *text =
        g_convert(size ? raw : "", (gssize)size, "UTF-8", is_utf16 ? "UTF-16" : "UTF-8", &good, &written, NULL);
    const char *end = NULL;
    if (text && good == size && g_utf8_validate_len(text, written, &end))
        return g_string_new(g_str_has_prefix(text, "\xEF\xBB\xBF") ? text + 3 : text);
    error_set(error, EXIT_BAD_INPUT, "%s is not valid %s text at byte %zu; save it as UTF-8", source,
              is_utf16 ? "UTF-16" : "UTF-8", end ? (size_t)(end - text) : good);
    return NULL;
}

static void unify_line_ends(GString *text) {
    char *to = text->str;
    for (const char *from = to; *from; from++)
        if (from[0] != '\r' || from[1] != '\n')
            *to++ = *from;
    g_string_truncate(text, to - text->str);
}

GString *corpus_read(const char *source, GError **error) {
    if (g_str_equal(source, "builtin"))
        return g_string_new(builtin_text);
    g_autoptr(GBytes) bytes =
        corpus_is_path(source) ? file_read(source, error) : hub_fetch_wikitext(source + strlen(WIKITEXT), error);
    GString *text = bytes ? decode(bytes, source, error) : NULL;
    if (text)
        unify_line_ends(text);
    return text;
}

void corpus_join_rows(GString *text) {
    g_autofree char *lines = g_strdup(text->str);
    g_string_truncate(text, 0);
    for (const char *line = lines, *end; *line; line = end) {
        end = strchrnul(line, '\n');
        end += *end == '\n';
        if (line + strspn(line, " \t\n") >= end)
            continue;
        if (text->len)
            g_string_append_c(text, ' ');
        g_string_append_len(text, line, end - line);
    }
}

GArray *corpus_read_ids(const char *path, GError **error) {
    static const char SPACE[] = " \t\r\n\f\v";
    g_autoptr(GString) text = corpus_read(path, error);
    if (!text)
        return NULL;
    g_autoptr(GArray) ids = g_array_new(FALSE, FALSE, sizeof(int32_t));
    char *rest = NULL;
    for (char *word = strtok_r(text->str, SPACE, &rest); word; word = strtok_r(NULL, SPACE, &rest)) {
        guint64 number;
        if (!g_ascii_string_to_unsigned(word, 10, 0, INT32_MAX, &number, NULL)) {
            error_set(error, EXIT_BAD_INPUT, "%s: word %u, \"%.40s\", is not a token id", path, ids->len + 1, word);
            return NULL;
        }
        int32_t id = (int32_t)number;
        g_array_append_val(ids, id);
    }
    return g_steal_pointer(&ids);
}
