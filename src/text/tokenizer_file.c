#include "text/tokenizer_file.h"

#include <math.h>

typedef struct {
    TokenizerFile *file;
    const char *start, *at, *end;
    GError **error;
    size_t values; // that Jansson holds
} Cursor;

static bool fail_at(const Cursor *cursor, const char *problem) {
    int line = 1;
    for (const char *at = cursor->start; at < cursor->at; at++)
        line += *at == '\n';
    return fail_input(cursor->error, "line %d: %s", line, problem);
}

// The next character that is not white space, or NUL at the end.
static char peek(Cursor *cursor) {
    const char *at = cursor->at;
    while (at < cursor->end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    cursor->at = at;
    return at < cursor->end ? *at : '\0';
}

static bool take(Cursor *cursor, char wanted) {
    bool found = peek(cursor) == wanted;
    cursor->at += found;
    return found;
}

static bool expect(Cursor *cursor, char wanted) {
    if (take(cursor, wanted))
        return true;
    g_autofree char *problem = g_strdup_printf("'%c' expected", wanted);
    return fail_at(cursor, cursor->at < cursor->end ? problem : "the file ends too early");
}

static json_t *read_value(Cursor *cursor) {
    json_error_t cause;
    json_t *value = json_parse(cursor->at, cursor->end - cursor->at,
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &cause);
    cursor->at += cause.position;
    if (!value)
        fail_at(cursor, cause.text);
    return value;
}

static bool read_string(Cursor *cursor, Span *text) {
    if (!expect(cursor, '"'))
        return false;
    const char *at = cursor->at;
    while (at < cursor->end && *at != '"' && *at != '\\' && (uint8_t)*at >= ' ')
        at++;
    if (at < cursor->end && *at == '"') {
        *text = (Span){cursor->at, at - cursor->at};
        cursor->at = at + 1;
        return true;
    }
    cursor->at--;
    g_autoptr(json_t) value = read_value(cursor);
    if (!value)
        return false;
    text->size = json_string_length(value);
    text->data = g_string_chunk_insert_len(cursor->file->unescaped, json_string_value(value), text->size);
    return true;
}

static bool read_key(Cursor *cursor, Span *key) {
    return read_string(cursor, key) && (utf8_is_valid(*key) || fail_at(cursor, "invalid UTF-8")) && expect(cursor, ':');
}

// `brackets` is "{}" or "[]".
static bool read_items(Cursor *cursor, const char *brackets, bool (*read_item)(Cursor *, void *), void *items) {
    if (!expect(cursor, brackets[0]))
        return false;
    if (take(cursor, brackets[1]))
        return true;
    do {
        if (!read_item(cursor, items))
            return false;
    } while (take(cursor, ','));
    return expect(cursor, brackets[1]);
}

static bool read_entry(Cursor *cursor, void *entries) {
    VocabularyEntry entry = {0};
    if (!read_key(cursor, &entry.text))
        return false;
    bool is_number = g_ascii_isdigit(peek(cursor));
    while (cursor->at < cursor->end && g_ascii_isdigit(*cursor->at) && entry.id < MAX_ID)
        entry.id = entry.id * 10 + (*cursor->at++ - '0');
    g_array_append_val(entries, entry);
    return (is_number && entry.id < MAX_ID && cursor->file->entries->len <= MAX_ID) ||
           fail_at(cursor, "a token id must be a whole number below 2^22, and only one token's");
}

// The library's JSON parser divides the digits by a power of ten, which rounds twice. That last bit decides ties.
static bool read_score(Cursor *cursor, double *score) {
    peek(cursor);
    const char *at = cursor->at;
    g_autoptr(json_t) value = read_value(cursor);
    if (!json_is_number(value))
        return value && fail_at(cursor, "a score must be a number");
    uint64_t digits = 0;
    int decimals = 0;
    bool is_fraction = false;
    for (at += *at == '-'; at < cursor->at && digits <= UINT64_MAX / 10 - 1 && *at != 'e' && *at != 'E'; at++) {
        decimals += is_fraction;
        is_fraction |= *at == '.';
        digits = *at == '.' ? digits : digits * 10 + (*at - '0');
    }
    *score = json_number_value(value);
    if (at == cursor->at)
        *score = copysign((double)digits / pow(10, decimals), *score);
    return true;
}

static bool read_scored_entry(Cursor *cursor, void *entries) {
    VocabularyEntry entry = {.id = cursor->file->scores->len};
    double score;
    if (!expect(cursor, '[') || !read_string(cursor, &entry.text) || !expect(cursor, ',') ||
        !read_score(cursor, &score) || !expect(cursor, ']'))
        return false;
    g_array_append_val(entries, entry);
    g_array_append_val(cursor->file->scores, score);
    return (utf8_is_valid(entry.text) || fail_at(cursor, "invalid UTF-8")) &&
           (entry.id < MAX_ID || fail_at(cursor, "a token id must be below 2^22"));
}

// Either ["left", "right"] or "left right".
static bool read_merge(Cursor *cursor, void *merges) {
    MergeRule rule = {.rank = cursor->file->merges->len + 1};
    if (take(cursor, '[')) {
        if (!read_string(cursor, &rule.left) || !expect(cursor, ',') || !read_string(cursor, &rule.right) ||
            !expect(cursor, ']'))
            return false;
    } else {
        Span line;
        if (!read_string(cursor, &line))
            return false;
        if (span_starts_with(line, SPAN("#version")))
            return true;
        const char *space = memchr(line.data, ' ', line.size);
        if (!space || space != memrchr(line.data, ' ', line.size))
            return fail_at(cursor, "a merge must be two tokens with one space between them");
        rule =
            (MergeRule){{line.data, space - line.data}, span_slice(line, space + 1 - line.data, line.size), rule.rank};
    }
    g_array_append_val(merges, rule);
    return rule.rank <= MAX_MERGES || fail_at(cursor, "more than 2^22 merges");
}

static bool read_member(Cursor *cursor, void *object) {
    Span key;
    if (!read_key(cursor, &key))
        return false;
    g_autofree char *name = g_strndup(key.data, key.size);
    TokenizerFile *file = cursor->file;
    bool in_model = object != file->root;
    if (!in_model && g_str_equal(name, "model")) {
        g_autoptr(json_t) model = json_object();
        json_object_set(object, name, model);
        return read_items(cursor, "{}", read_member, model);
    }
    if (in_model && g_str_equal(name, "vocab") && (peek(cursor) == '{' || peek(cursor) == '[')) {
        if (file->entries)
            return fail_at(cursor, "a second vocab");
        file->entries = g_array_new(false, false, sizeof(VocabularyEntry));
        if (peek(cursor) == '{')
            return read_items(cursor, "{}", read_entry, file->entries);
        file->scores = g_array_new(false, false, sizeof(double));
        return read_items(cursor, "[]", read_scored_entry, file->entries);
    }
    if (in_model && g_str_equal(name, "merges") && peek(cursor) == '[') {
        if (file->merges)
            return fail_at(cursor, "a second list of merges");
        file->merges = g_array_new(false, false, sizeof(MergeRule));
        return read_items(cursor, "[]", read_merge, file->merges);
    }
    cursor->values += 1 + json_count_values(cursor->at, cursor->end - cursor->at);
    if (cursor->values > JSON_VALUES_MAX)
        return fail_at(cursor, "more than 2^21 values beside the vocab and the merges");
    g_autoptr(json_t) value = read_value(cursor);
    if (value && !json_is_null(value))
        json_object_set(object, name, value);
    return value != NULL;
}

TokenizerFile tokenizer_file_new(GBytes *bytes) {
    return (TokenizerFile){.root = json_object(), .bytes = g_bytes_ref(bytes), .unescaped = g_string_chunk_new(4096)};
}

bool tokenizer_file_parse(TokenizerFile *file, GError **error) {
    Span text;
    text.data = g_bytes_get_data(file->bytes, &text.size);
    size_t mark = span_starts_with(text, SPAN("\uFEFF")) ? 3 : 0;
    Cursor cursor = {file, text.data, text.data + mark, text.data + text.size, error, 0};
    if (!read_items(&cursor, "{}", read_member, file->root))
        return false;
    peek(&cursor);
    return cursor.at == cursor.end || fail_at(&cursor, "text after the end of the JSON object");
}

void tokenizer_file_clear(TokenizerFile *file) {
    g_clear_pointer(&file->root, json_decref);
    g_clear_pointer(&file->entries, g_array_unref);
    g_clear_pointer(&file->scores, g_array_unref);
    g_clear_pointer(&file->merges, g_array_unref);
    g_clear_pointer(&file->bytes, g_bytes_unref);
    g_clear_pointer(&file->unescaped, g_string_chunk_free);
}

bool steps_read(json_t *root, const char *key, const char *list_key, StepReader *add, void *stage, GError **error) {
    g_autoptr(json_t) waiting = json_array();
    json_array_append(waiting, json_object_get(root, key));
    for (size_t i = 0; i < json_array_size(waiting); i++) {
        json_t *step = json_array_get(waiting, i), *list = json_object_get(step, list_key);
        if (json_array_size(waiting) + json_array_size(list) > MAX_STEPS)
            return fail_input(error, "the %s has more than %d steps", key, MAX_STEPS);
        const char *type;
        if (!fields_read(step, key, error, "{s:s}", "type", &type))
            return false;
        if (!g_str_equal(type, "Sequence")) {
            if (!add(stage, step, type, error))
                return false;
        } else if (!json_is_array(list)) {
            return fail_input(error, "malformed %s: a Sequence needs the list \"%s\"", key, list_key);
        } else {
            for (size_t j = 0; j < json_array_size(list); j++)
                json_array_insert(waiting, i + 1 + j, json_array_get(list, j));
        }
    }
    return true;
}

bool fields_read(json_t *object, const char *what, GError **error, const char *format, ...) {
    va_list fields;
    va_start(fields, format);
    json_error_t cause;
    int status = json_vunpack_ex(object, &cause, 0, format, fields);
    va_end(fields);
    return status == 0 || fail_input(error, "malformed %s: %s", what, cause.text);
}

bool field_read_character(Span *character, json_t *step, const char *key, GError **error) {
    const char *type = json_member_text(step, "type", "");
    if (!fields_read(step, type, error, "{s:s%}", key, &character->data, &character->size))
        return false;
    return span_first_character(*character).size == character->size ||
           fail_input(error, "malformed %s: its %s must be one character", type, key);
}

bool metaspace_read(Metaspace *metaspace, json_t *step, GError **error) {
    const char *scheme = "always";
    int add_prefix_space = true;
    metaspace->split = true;
    if (!field_read_character(&metaspace->mark, step, "replacement", error) ||
        !fields_read(step, "Metaspace", error, "{s?s, s?b, s?b}", "prepend_scheme", &scheme, "add_prefix_space",
                     &add_prefix_space, "split", &metaspace->split))
        return false;
    if (g_str_equal(scheme, "never"))
        metaspace->prepend = PREPEND_NEVER;
    else if (!add_prefix_space)
        return fail_input(error, "malformed Metaspace: add_prefix_space contradicts prepend_scheme %s", scheme);
    else if (g_str_equal(scheme, "first"))
        metaspace->prepend = PREPEND_FIRST;
    else if (g_str_equal(scheme, "always"))
        metaspace->prepend = PREPEND_ALWAYS;
    else
        return fail_input(error, "the prepend_scheme %s is not supported", scheme);
    return true;
}
