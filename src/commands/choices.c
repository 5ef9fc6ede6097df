#include "commands/choices.h"

#include <string.h>

static bool has_cached_layer(const ModelConfig *config, int first, int last) {
    while (first < last && !config_layer_is_cached(config, first))
        first++;
    return config_layer_is_cached(config, first);
}

static bool fail_without_cache(const char *range, const ModelConfig *config, GError **error) {
    g_autoptr(GString) cached = g_string_new(NULL);
    for (int place = 0; place < config->cached_count; place++)
        g_string_append_printf(cached, "%s%d", place ? "," : "", config->cached_layers[place]);
    return fail_input(error, "--layers has \"%s\", but only these layers have a KV cache: %s", range, cached->str);
}

// `config` is NULL unless the numbers are layers that need a cache.
static bool read_ranges(bool *chosen, const char *flag, const char *text, int count, const ModelConfig *config,
                        GError **error) {
    memset(chosen, !text, count * sizeof *chosen);
    g_auto(GStrv) ranges = g_strsplit(text ? text : "", ",", -1);
    for (char **range = ranges; *range; range++) {
        g_auto(GStrv) ends = g_strsplit(g_strstrip(*range), "-", 2);
        guint64 first, last;
        if (!ends[0] || !g_ascii_string_to_unsigned(ends[0], 10, 0, count - 1, &first, NULL) ||
            !g_ascii_string_to_unsigned(ends[1] ? ends[1] : ends[0], 10, first, count - 1, &last, NULL))
            return fail_input(error, "--%s has \"%s\", but takes numbers and ranges from 0 to %d, as in 0,4-7", flag,
                              *range, count - 1);
        if (config && !has_cached_layer(config, (int)first, (int)last))
            return fail_without_cache(*range, config, error);
        memset(chosen + first, true, (last + 1 - first) * sizeof *chosen);
    }
    return true;
}

bool choices_read(bool *chosen, const char *flag, const char *text, int count, GError **error) {
    return read_ranges(chosen, flag, text, count, NULL, error);
}

bool choices_read_cached_layers(bool *chosen, const char *text, const ModelConfig *config, GError **error) {
    return read_ranges(chosen, "layers", text, config->layers, config, error);
}
