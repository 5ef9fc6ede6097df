// Which files make up a model.
#include "hub/hub.h"

#include <string.h>

#include "base/json.h"
#include "hub/snapshot.h"
#include "hub/store.h"

#define CONFIG "config.json"
#define OTHER_UPLOAD "choose another revision or upload of this model"

static bool gather_shards(HubRepo *repo, const char *index_file, GError **error) {
    g_autofree char *path = store_file_path(repo, index_file);
    g_autoptr(json_t) index = json_file_read(path, error);
    if (!index)
        return false;
    json_t *shards = json_object_get(index, "weight_map"), *shard;
    if (json_object_size(shards) == 0)
        return fail_input(error, "%s of %s has no weight_map: " OTHER_UPLOAD, index_file, repo->id);
    const char *tensor;
    g_autoptr(GHashTable) gathered = g_hash_table_new(g_str_hash, g_str_equal);
    json_object_foreach(shards, tensor, shard) {
        const char *file = json_string_value(shard);
        if (file && !g_hash_table_add(gathered, (char *)file))
            continue;
        if (!hub_is_inner_path(file))
            return fail_input(error, "%s of %s puts %s in no file inside the repository: " OTHER_UPLOAD, index_file,
                              repo->id, tensor);
        if (!snapshot_get(repo, file, "its index lists that shard, so " OTHER_UPLOAD, error))
            return false;
    }
    return true;
}

// A cached file settles it: the cache need not know that those before it are absent.
static const char *gather_one_of(HubRepo *repo, const char *const *files, const char *cure, GError **error) {
    for (const char *const *file = files; *file; file++)
        if (store_has_file(repo, *file))
            return *file;
    for (const char *const *file = files; *file; file++) {
        GError *cause = NULL;
        if (snapshot_try(repo, *file, &cause))
            return *file;
        if (cause) {
            g_propagate_error(error, cause);
            return NULL;
        }
    }
    g_autofree char *list = g_strjoinv(" or ", (char **)files);
    error_set(error, EXIT_BAD_INPUT, "%s@%s has no %s: %s", repo->id, repo->revision, list, cure);
    return NULL;
}

static bool gather_weights(HubRepo *repo, GError **error) {
    const char *file = gather_one_of(repo, hub_weight_files, "choose an upload in transformers' format", error);
    return file && (!g_str_has_suffix(file, HUB_INDEX_SUFFIX) || gather_shards(repo, file, error));
}

static bool gather_tokenizer(HubRepo *repo, GError **error) {
    const char *cure = "give --tokenizer a tokenizer.json, which transformers saves, or cl100k_base.tiktoken";
    const char *file = gather_one_of(repo, hub_tokenizer_files, cure, error);
    return file && (file == hub_tokenizer_files[0] || snapshot_get(repo, HUB_TOKENIZER_SETTINGS, cure, error));
}

static bool gather_if_present(HubRepo *repo, const char *file, GError **error) {
    GError *cause = NULL;
    if (snapshot_try(repo, file, &cause) || !cause)
        return true;
    g_propagate_error(error, cause);
    return false;
}

// Offline, a cache that another program has filled, or a mirror, cannot tell an absent file from one that was not
// fetched.
static bool gather_if_online(HubRepo *repo, const char *file, GError **error) {
    return repo->settings.offline || gather_if_present(repo, file, error);
}

static bool gather_serving_files(HubRepo *repo, GError **error) {
    static const char *const files[] = {"tokenizer.json",
                                        "tokenizer.model",
                                        HUB_TOKENIZER_SETTINGS,
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        HUB_GENERATION_SETTINGS,
                                        HUB_CHAT_TEMPLATE,
                                        "chat_template.json",
                                        "preprocessor_config.json",
                                        "processor_config.json",
                                        "video_preprocessor_config.json"};
    for (size_t i = 0; i < G_N_ELEMENTS(files); i++)
        if (!gather_if_online(repo, files[i], error))
            return false;
    return true;
}

static bool gather_parts(HubRepo *repo, const void *wanted, GError **error) {
    HubParts parts = *(const HubParts *)wanted;
    return (!(parts & HUB_CONFIG) ||
            snapshot_get(repo, CONFIG, "choose an upload in transformers' format, not GGUF or an adapter", error)) &&
           (!(parts & HUB_TOKENIZER) || gather_tokenizer(repo, error)) &&
           (!(parts & HUB_CHAT) || (gather_if_present(repo, HUB_TOKENIZER_SETTINGS, error) &&
                                    gather_if_present(repo, HUB_CHAT_TEMPLATE, error))) &&
           (!(parts & HUB_SETTINGS) || gather_if_online(repo, HUB_TOKENIZER_SETTINGS, error)) &&
           (!(parts & HUB_ENDS) || gather_if_online(repo, HUB_GENERATION_SETTINGS, error)) &&
           (!(parts & HUB_WEIGHTS) || gather_weights(repo, error)) &&
           (!(parts & HUB_SERVING) || gather_serving_files(repo, error));
}

static bool gather_checkpoint(HubRepo *repo, const void *file, GError **error) {
    return snapshot_get(repo, file, "check the name after the colon", error);
}

bool hub_fetch_model(HubModel *model, const char *name, HubParts parts, GError **error) {
    *model = (HubModel){0};
    bool exists = g_file_test(name, G_FILE_TEST_EXISTS);
    if (g_file_test(name, G_FILE_TEST_IS_DIR) || (hub_is_lone_checkpoint(name) && (exists || !strchr(name, ':')))) {
        model->folder = g_strdup(name);
        return true;
    }
    if (g_regex_match_simple("\\.gguf$|-gguf:", name, G_REGEX_CASELESS | G_REGEX_RAW, 0))
        return fail_input(error, "the model %s is a GGUF file, and " HUB_NOT_GGUF, name);
    if (strstr(name, "://")) // not quoted, as an address can hold a token
        return fail_input(error,
                          "the model is an address: write only its OWNER/NAME, and set HF_ENDPOINT for a mirror");
    if (exists)
        return fail_input(error, "the model %s is a file: name a folder with " CONFIG " and the weights, or a .pt file",
                          name);
    const char *colon = name + strcspn(name, ":@"), *revision = strchrnul(name, '@');
    g_autofree char *file = *colon == ':' ? g_strndup(colon + 1, revision - colon - 1) : NULL;
    g_autofree char *without_file = g_strdup_printf("%.*s%s", (int)(colon - name), name, revision);
    g_auto(HubRepo) repo = {0};
    if (!hub_repo_open(&repo, without_file, false) ||
        (file && !(hub_is_inner_path(file) && hub_is_lone_checkpoint(file))))
        return fail_input(error,
                          "the model '%s' is neither a folder nor a hub name: check the path, or write "
                          "OWNER/NAME[@REVISION] or a short name of docs/downloads.md",
                          name);
    const char *probe = (parts & HUB_TOKENIZER) && !(parts & HUB_CONFIG) ? hub_tokenizer_files[0] : CONFIG;
    if (!(file ? snapshot_fetch(&repo, file, gather_checkpoint, file, error)
               : snapshot_fetch(&repo, probe, gather_parts, &parts, error)))
        return false;
    *model = (HubModel){.folder = store_file_path(&repo, file), .commit = g_strdup(repo.commit)};
    return true;
}

void hub_model_clear(HubModel *model) {
    g_clear_pointer(&model->folder, g_free);
    g_clear_pointer(&model->commit, g_free);
}
