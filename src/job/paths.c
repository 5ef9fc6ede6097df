#include "job/paths.h"

#include <string.h>

#include "base/words.h"
#include "text/corpus.h"

static char *resolve(const char *path, const char *base) {
    if (g_str_equal(path, "~") || g_str_has_prefix(path, "~/"))
        return g_build_filename(g_get_home_dir(), path + 1, NULL);
    return base && !g_path_is_absolute(path) ? g_build_filename(base, path, NULL) : g_strdup(path);
}

// The path that an arm or a text names, or NULL.
static const char *path_in(const Option *option, const char *item) {
    if (option->kind == OPTION_ARMS)
        return g_str_has_prefix(item, "plan:") ? item + strlen("plan:") : NULL;
    return *item && corpus_is_path(item) ? item : NULL;
}

static bool names_a_file(const Option *option, const char *item, const char *base) {
    g_autofree char *path = path_in(option, item) ? resolve(path_in(option, item), base) : NULL;
    return path && g_file_test(path, G_FILE_TEST_EXISTS);
}

static char *resolve_item(const Option *option, const char *item, const char *base) {
    const char *inner = path_in(option, item);
    g_autofree char *path = inner ? resolve(inner, base) : NULL;
    return path ? g_strdup_printf("%.*s%s", (int)(inner - item), item, path) : g_strdup(item);
}

// The name of a file may hold commas.
static char *resolve_list(const Option *option, const char *value, const char *base) {
    g_auto(GStrv) items =
        names_a_file(option, value, base) ? g_strdupv((char *[]){(char *)value, NULL}) : words_split(value);
    GString *list = g_string_new(NULL);
    for (char **item = items; *item; item++) {
        g_autofree char *resolved = resolve_item(option, *item, base);
        words_append(list, resolved);
    }
    return g_string_free(list, FALSE);
}

char *paths_resolve(const Option *option, const char *value, const char *base) {
    if (option->kind < OPTION_PATH || !*value)
        return g_strdup(value);
    if (option->kind == OPTION_ARMS || option->kind == OPTION_CORPUS)
        return option->is_list ? resolve_list(option, value, base) : resolve_item(option, value, base);
    g_autofree char *path = resolve(value, base);
    bool is_hub_name = option->kind == OPTION_MODEL && !strchr("./~", *value) && !g_file_test(path, G_FILE_TEST_EXISTS);
    return g_strdup(is_hub_name ? value : path);
}
