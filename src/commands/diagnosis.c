#include "commands/diagnosis.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"

// The first name in the folder that fits the pattern and passes `test`, which may be NULL.
static char *find_entry(const char *folder, const char *pattern, bool (*test)(const char *path)) {
    g_autoptr(GDir) entries = g_dir_open(folder, 0, NULL);
    for (const char *name; entries && (name = g_dir_read_name(entries));) {
        g_autofree char *path = g_build_filename(folder, name, NULL);
        if (g_pattern_match_simple(pattern, name) && (!test || test(path)))
            return g_strdup(name);
    }
    return NULL;
}

static bool holds(const char *folder, const char *pattern) {
    g_autofree char *name = find_entry(folder, pattern, NULL);
    return name != NULL;
}

static bool holds_config(const char *folder) {
    return holds(folder, "config.json");
}

static bool is_lfs_pointer(const char *path) {
    char start[sizeof HUB_LFS_POINTER] = "";
    FILE *file = g_file_test(path, G_FILE_TEST_IS_REGULAR) ? fopen(path, "rb") : NULL;
    if (!file)
        return false;
    bool is_long_enough = fread(start, sizeof start - 1, 1, file) == 1;
    fclose(file);
    return is_long_enough && g_str_equal(start, HUB_LFS_POINTER);
}

static char *explain_pointer(const char *folder, const char *name) {
    g_autofree char *pointer = find_entry(folder, name, is_lfs_pointer);
    return pointer ? g_strdup_printf("%s is a Git LFS pointer, so run `git lfs pull` in its folder", pointer) : NULL;
}

static char *explain_config(const char *folder) {
    if (holds_config(folder))
        return explain_pointer(folder, "config.json");
    if (holds(folder, "*.gguf"))
        return g_strdup("the folder has a GGUF file, and " HUB_NOT_GGUF);
    if (holds(folder, "adapter_config.json"))
        return g_strdup("the folder has only an adapter, so merge it into its model and save that");
    if (holds(folder, "params.json"))
        return g_strdup("the folder is in its makers' own format, so take the upload in transformers' format");
    if (holds(folder, "snapshots"))
        return g_strdup(
            "the folder is part of a hub cache, so name the model as OWNER/NAME, or a folder under snapshots");
    g_autofree char *inner = find_entry(folder, "*", holds_config);
    return inner ? g_strdup_printf("did you mean its folder %s?", inner)
                 : g_strdup("name the folder that holds config.json and the weights");
}

static char *explain_tokenizer(const char *folder) {
    const char *file = hub_pick_file(folder, hub_tokenizer_files);
    return holds(folder, file) ? explain_pointer(folder, file)
                               : g_strdup("give --tokenizer the model's tokenizer.json, or its hub name");
}

static char *explain_index(const char *folder, const char *name) {
    g_autofree char *path = g_build_filename(folder, name, NULL);
    g_autoptr(json_t) index = json_file_read(path, NULL);
    const char *tensor;
    json_t *entry;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, entry) {
        const char *file = json_string_value(entry);
        g_autofree char *shard = hub_is_inner_path(file) ? g_build_filename(folder, file, NULL) : NULL;
        if (shard && !g_file_test(shard, G_FILE_TEST_EXISTS))
            return g_strdup_printf("%s lists the shard %s, so the copy is incomplete: download that again", name, file);
    }
    return explain_pointer(folder, name);
}

static char *explain_weights(const char *folder) {
    const char *file = hub_pick_file(folder, hub_weight_files);
    // Early uploads say so in a file of their own, and not in config.json.
    if (holds(folder, "quantize_config.json") || holds(folder, "quant_config.json"))
        return g_strdup_printf("the weights are quantized (%s), so use the model's bf16, fp16, fp32 or FP8 checkpoint",
                               holds(folder, "quantize_config.json") ? "gptq" : "awq");
    if (holds(folder, file))
        return g_str_has_suffix(file, HUB_INDEX_SUFFIX) ? explain_index(folder, file) : NULL;
    if (holds(folder, "*-of-*.safetensors") || holds(folder, "*-of-*.bin"))
        return g_strdup("the folder has shards without their " HUB_INDEX_SUFFIX ", so download that too");
    return g_strdup(holds(folder, "*.gguf") ? "the folder has a GGUF file, and " HUB_NOT_GGUF
                                            : "download the weights, as safetensors or pytorch_model.bin");
}

bool diagnose_model(const char *folder, HubParts part, GError **error) {
    if (!error || !g_file_test(folder, G_FILE_TEST_IS_DIR))
        return false;
    g_autofree char *reason = part == HUB_CONFIG      ? explain_config(folder)
                              : part == HUB_TOKENIZER ? explain_tokenizer(folder)
                                                      : explain_weights(folder);
    g_autoptr(GError) cause = reason ? g_steal_pointer(error) : NULL;
    if (cause)
        error_set(error, cause->code, "%s; %s", cause->message, reason);
    return false;
}
