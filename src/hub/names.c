#include "hub/names.h"

#include <glib.h>
#include <string.h>

const char *const hub_tokenizer_files[] = {"tokenizer.json", "tokenizer.model", NULL};
const char *const hub_weight_files[] = {"model.safetensors", "model.safetensors" HUB_INDEX_SUFFIX, "pytorch_model.bin",
                                        "pytorch_model.bin" HUB_INDEX_SUFFIX, NULL};

const char *hub_pick_file(const char *folder, const char *const *files) {
    for (const char *const *file = files; *file; file++) {
        g_autofree char *path = g_build_filename(folder, *file, NULL);
        if (g_file_test(path, G_FILE_TEST_EXISTS))
            return *file;
    }
    return files[0];
}

bool hub_is_lone_checkpoint(const char *name) {
    return (g_str_has_suffix(name, ".pt") || g_str_has_suffix(name, ".pth")) && !g_file_test(name, G_FILE_TEST_IS_DIR);
}

static bool matches(const char *pattern, const char *text) {
    return text && g_regex_match_simple(pattern, text, G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0);
}

bool hub_is_sha1(const char *text) {
    return matches("^[0-9a-f]{40}$", text);
}

bool hub_is_sha256(const char *text) {
    return matches("^[0-9a-f]{64}$", text);
}

bool hub_is_inner_path(const char *text) {
    // No part is empty, "." or "..", or too long for a file name.
    return text && strlen(text) < PATH_MAX && !matches("(^|/)\\.{0,2}(/|$)|[\\x00-\\x1f\\x7f\\\\]|[^/]{256}", text);
}

bool hub_is_repo_id(const char *text) {
    // "--" stands for the slash in the cache's folder names.
    return matches("^(\\b[A-Za-z0-9_.-]{1,96}\\b)/(?1)$", text) && !matches("--|\\.\\.", text);
}
