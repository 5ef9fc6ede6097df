#include "text/tokenizer_settings.h"

#include "base/file.h"

static char *path_if_present(const char *tokenizer_path, const char *name) {
    g_autofree char *folder = g_path_get_dirname(tokenizer_path), *path = g_build_filename(folder, name, NULL);
    return g_file_test(path, G_FILE_TEST_EXISTS) ? g_steal_pointer(&path) : NULL;
}

static bool add_template(json_t *settings, const char *path, GError **error) {
    g_autoptr(GBytes) text = file_read_at_most(path, JSON_FILE_MIB_MAX, error);
    return text && (json_object_set_new(settings, "chat_template", json_string(g_bytes_get_data(text, NULL))) == 0 ||
                    fail_input(error, "%s is not UTF-8", path));
}

json_t *tokenizer_settings_read(const char *tokenizer_path, GError **error) {
    g_autofree char *path = path_if_present(tokenizer_path, HUB_TOKENIZER_SETTINGS),
                    *template = path_if_present(tokenizer_path, HUB_CHAT_TEMPLATE);
    // transformers writes 10^30 for a model_max_length that it does not know.
    g_autoptr(json_t) settings = path ? json_file_read_reals(path, error) : json_object();
    return settings && (!template || add_template(settings, template, error)) ? g_steal_pointer(&settings) : NULL;
}

const char *tokenizer_settings_token(json_t *settings, const char *key, const char *fallback) {
    return json_member_text(json_object_get(settings, key), "content", json_member_text(settings, key, fallback));
}
