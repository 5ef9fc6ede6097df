#include "base/stored.h"

json_t *stored_json_read(const char *path, GError **error) {
    g_autoptr(json_t) file = json_file_read(path, error);
    if (!file)
        return NULL;
    json_int_t version = json_integer_value(json_object_get(file, "format_version"));
    if (version < 1)
        error_set(error, EXIT_BAD_INPUT, "%s was not written by kvcal: it has no format_version", path);
    else if (version > FORMAT_VERSION)
        error_set(error, EXIT_BAD_INPUT, "%s has format version %lld, and this kvcal reads up to %d; upgrade kvcal",
                  path, (long long)version, FORMAT_VERSION);
    else
        return g_steal_pointer(&file);
    return NULL;
}

char *stored_hash_text(uint64_t hash) {
    return g_strdup_printf("%016" G_GINT64_MODIFIER "x", hash);
}
