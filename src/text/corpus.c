#include "text/corpus.h"

#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/hub.h"

static const char WIKITEXT[] = "wikitext-2:";

static const unsigned char BUILTIN_TEXT[] = {
#embed "../../data/sample.txt"
};

bool corpus_is_path(const char *source) {
    return !g_str_equal(source, "builtin") && !corpus_is_wikitext(source);
}

bool corpus_is_wikitext(const char *source) {
    return g_str_has_prefix(source, WIKITEXT);
}

// The bytes that a valid text takes in UTF-16.
static size_t utf16_size(const char *text) {
    glong units = 0;
    g_free(g_utf8_to_utf16(text, -1, NULL, &units, NULL));
    return 2 * (size_t)units;
}

static GString *decode(GBytes *bytes, const char *source, GError **error) {
    size_t size, good = 0, written = 0;
    const char *raw = g_bytes_get_data(bytes, &size);
    bool is_utf16 = size >= 2 && (memcmp(raw, "\xFF\xFE", 2) == 0 || memcmp(raw, "\xFE\xFF", 2) == 0);
    g_autofree char *text =
        g_convert(size ? raw : "", (gssize)size, "UTF-8", is_utf16 ? "UTF-16" : "UTF-8", &good, &written, NULL);
    const char *end = NULL;
    if (text && g_utf8_validate_len(text, written, &end) && good == size)
        return g_string_new(g_str_has_prefix(text, "\xEF\xBB\xBF") ? text + 3 : text);
    size_t offset = !text ? good : is_utf16 ? 2 + utf16_size(text) : (size_t)(end - text);
    error_set(error, EXIT_BAD_INPUT, "%s is not valid %s text at byte %zu; save it as UTF-8, and not compressed",
              source, is_utf16 ? "UTF-16" : "UTF-8", offset);
    return NULL;
}

// As Python reads a text: CRLF and a lone CR are LF.
static void unify_line_ends(GString *text) {
    char *to = text->str;
    for (const char *from = to; *from; from++)
        if (from[0] != '\r' || from[1] != '\n')
            *to++ = *from == '\r' ? '\n' : *from;
    g_string_truncate(text, to - text->str);
}

static GString *read_plain(const char *source, GError **error) {
    if (g_str_equal(source, "builtin"))
        return g_string_new_len((const char *)BUILTIN_TEXT, sizeof BUILTIN_TEXT);
    g_autoptr(GBytes) bytes =
        corpus_is_path(source) ? file_read(source, error) : hub_fetch_wikitext(source + strlen(WIKITEXT), error);
    GString *text = bytes ? decode(bytes, source, error) : NULL;
    if (text)
        unify_line_ends(text);
    return text;
}

// The `datasets` library writes JSON Lines under .json too.
static bool is_json_lines(const char *source) {
    return g_regex_match_simple("\\.(jsonl?|ndjson)$", source, G_REGEX_CASELESS | G_REGEX_RAW, 0);
}

static char *text_field(const char *line, GError **error) {
    json_error_t cause;
    g_autoptr(json_t) record = json_parse(line, strlen(line), JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES, &cause);
    const char *field = json_member_text(record, "text", NULL);
    if (field) {
        GString *text = g_string_new(field);
        unify_line_ends(text);
        return g_string_free(text, FALSE);
    }
    if (!record)
        error_set(error, EXIT_BAD_INPUT, "not valid JSON (%s); write one object a line, or rename plain text to .txt",
                  json_error_code(&cause) == json_error_null_character ? "it holds a NUL" : cause.text);
    else if (json_object_get(record, "messages") || json_object_get(record, "conversations"))
        error_set(error, EXIT_BAD_INPUT, "chat must come rendered; put what the chat template gives under \"text\"");
    else
        error_set(error, EXIT_BAD_INPUT, "this is no object with a string under \"text\"");
    return NULL;
}

GPtrArray *corpus_read_records(const char *source, GError **error) {
    g_autoptr(GString) text = read_plain(source, error);
    if (!text)
        return NULL;
    g_autoptr(GPtrArray) records = g_ptr_array_new_with_free_func(g_free);
    bool is_json = is_json_lines(source);
    char *rest = text->str;
    for (size_t number = 1; rest; number++) {
        const char *line = strsep(&rest, "\n");
        if (!line[strspn(line, " \t")])
            continue;
        char *record = is_json ? text_field(line, error) : g_strdup(line);
        if (!record) {
            g_prefix_error(error, "%s, line %zu: ", source, number);
            return NULL;
        }
        g_ptr_array_add(records, record);
    }
    return g_steal_pointer(&records);
}

GString *corpus_read(const char *source, GError **error) {
    if (!is_json_lines(source))
        return read_plain(source, error);
    g_autoptr(GPtrArray) records = corpus_read_records(source, error);
    GString *text = records ? g_string_new(NULL) : NULL;
    for (guint i = 0; text && i < records->len; i++) {
        g_string_append(text, records->pdata[i]);
        if (text->len && text->str[text->len - 1] != '\n')
            g_string_append_c(text, '\n');
    }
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
    static const char SPACE[] = " \t\n\f\v";
    g_autoptr(GString) text = read_plain(path, error);
    if (!text)
        return NULL;
    // A list as Python prints it. Outside one, "1,234" could be one id or two.
    if (text->str[strspn(text->str, SPACE)] == '[')
        g_strdelimit(text->str, "[],", ' ');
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
