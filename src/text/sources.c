#include "text/sources.h"

#include <string.h>

#include "base/words.h"
#include "text/corpus.h"

enum { SOURCES_MAX = 1024 };

static void source_free(void *pointer) {
    Source *source = pointer;
    g_free(source->name);
    if (source->text)
        g_string_free(source->text, TRUE);
    g_clear_pointer(&source->ids, g_array_unref);
    g_free(source);
}

static Source *add_source(GPtrArray *sources, const char *name) {
    Source *source = g_new0(Source, 1);
    source->name = g_strdup(name);
    g_ptr_array_add(sources, source);
    return source;
}

GPtrArray *sources_read(const char *list, GError **error) {
    g_autoptr(GPtrArray) sources = g_ptr_array_new_with_free_func(source_free);
    g_auto(GStrv) names = words_split(list ? list : "");
    if (g_strv_length(names) > SOURCES_MAX) {
        error_set(error, EXIT_BAD_INPUT, "a job takes up to %d texts, not %u; join them, or write them as JSON Lines",
                  SOURCES_MAX, g_strv_length(names));
        return NULL;
    }
    for (char **name = names; *name; name++) {
        Source *source = add_source(sources, *name);
        source->text = corpus_read(*name, error);
        if (!source->text)
            return NULL;
    }
    return g_steal_pointer(&sources);
}

GPtrArray *sources_read_ids(const char *path, GError **error) {
    g_autoptr(GPtrArray) sources = g_ptr_array_new_with_free_func(source_free);
    Source *source = add_source(sources, path);
    source->ids = corpus_read_ids(path, error);
    return source->ids ? g_steal_pointer(&sources) : NULL;
}

GArray *text_encode(const Tokenizer *tokenizer, const char *text, size_t size, GError **error) {
    GArray *ids = tokenizer_encode(tokenizer, text, size, true, error);
    if (ids && (int64_t)ids->len > 1 + tokenizer_suffix_length(tokenizer) &&
        g_array_index(ids, int32_t, 1) == tokenizer_bos(tokenizer))
        g_array_remove_index(ids, 0);
    return ids;
}

bool source_encode(Source *source, const Tokenizer *tokenizer, GError **error) {
    if (!source->ids)
        source->ids = text_encode(tokenizer, source->text->str, source->text->len, error);
    if (!source->ids)
        g_prefix_error(error, "%s: ", source->name);
    return source->ids != NULL;
}

int64_t source_length(const Source *source, const Tokenizer *tokenizer) {
    return (int64_t)source->ids->len - (source->text ? tokenizer_suffix_length(tokenizer) : 0);
}

GArray *sources_join_starts(const GPtrArray *sources, const Tokenizer *tokenizer, int64_t wanted, GError **error) {
    g_autoptr(GArray) ids = g_array_new(FALSE, FALSE, sizeof(int32_t));
    for (guint i = 0; i < sources->len; i++) {
        Source *source = sources->pdata[i];
        if (!source_encode(source, tokenizer, error))
            return NULL;
        g_array_append_vals(ids, source->ids->data,
                            MIN(source_share(wanted, i, sources->len), source_length(source, tokenizer)));
    }
    return g_steal_pointer(&ids);
}

// Cuts `folder` back to what it shares with the path, up to a slash.
static void keep_common_folder(char *folder, const char *path) {
    size_t same = 0;
    while (folder[same] && folder[same] == path[same])
        same++;
    while (same > 0 && folder[same - 1] != '/')
        same--;
    folder[same] = '\0';
}

GStrv sources_titles(const char *list) {
    g_auto(GStrv) names = words_split(list ? list : "");
    if (g_strv_length(names) < 2)
        return NULL;
    g_autofree char *folder = NULL;
    for (char **name = names; *name; name++) {
        if (!corpus_is_path(*name))
            continue;
        g_autofree char *given = *name, *absolute = g_canonicalize_filename(given, NULL);
        *name = g_utf8_make_valid(absolute, -1);
        folder = folder ? folder : g_strdup(*name);
        keep_common_folder(folder, *name);
    }
    for (char **name = names; folder && *name; name++)
        if (corpus_is_path(*name))
            memmove(*name, *name + strlen(folder), strlen(*name) - strlen(folder) + 1);
    return g_steal_pointer(&names);
}
