#include "base/json.h"

#include <math.h>
#include <string.h>

#include "base/file.h"

size_t json_count_values(const char *text, size_t size) {
    size_t count = 0, depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < size && (depth || (!count && strchr("[{ \t\r\n", text[i]))); i++) {
        quoted ^= text[i] == '"';
        if (quoted) {
            i += text[i] == '\\';
            continue;
        }
        bool opens = text[i] == '[' || text[i] == '{';
        count += opens || text[i] == ',';
        depth += opens - (text[i] == ']' || text[i] == '}');
    }
    return count;
}

json_t *json_parse(const char *text, size_t size, size_t flags, json_error_t *cause) {
    if (json_count_values(text, size) <= JSON_VALUES_MAX)
        return json_loadb(text, size, flags, cause);
    *cause = (json_error_t){.line = 1};
    g_snprintf(cause->text, sizeof cause->text, "it has more than %d values", JSON_VALUES_MAX);
    return NULL;
}

static json_t *read_object(const char *path, size_t flags, GError **error) {
    g_autoptr(GBytes) bytes = file_read_at_most(path, JSON_FILE_MIB_MAX, error);
    if (!bytes)
        return NULL;
    size_t size;
    const char *text = g_bytes_get_data(bytes, &size);
    size_t mark = size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t cause;
    g_autoptr(json_t) value = json_parse(text + mark, size - mark, JSON_ALLOW_NUL | flags, &cause);
    if (json_is_object(value))
        return g_steal_pointer(&value);
    if (value)
        error_set(error, EXIT_BAD_INPUT, "%s does not hold a JSON object", path);
    else
        error_set(error, EXIT_BAD_INPUT, "%s is not valid JSON: line %d: %s", path, cause.line, cause.text);
    return NULL;
}

json_t *json_file_read(const char *path, GError **error) {
    return read_object(path, 0, error);
}

json_t *json_file_read_reals(const char *path, GError **error) {
    return read_object(path, JSON_DECODE_INT_AS_REAL, error);
}

char *json_file_text(const json_t *value) {
    g_autofree char *text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(DBL_DIG));
    return g_strconcat(text, "\n", NULL);
}

json_t *json_figure(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

const char *json_member_text(const json_t *object, const char *key, const char *fallback) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : fallback;
}

double json_member_number(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

int json_member_count(const json_t *object, const char *key) {
    return (int)CLAMP(json_integer_value(json_object_get(object, key)), 0, INT_MAX - 1);
}
