#include "output/overlay.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cache/cells.h"
#include "cache/tensor_file.h"
#include "hub/names.h"
#include "model/checkpoint.h"

#define RECORD "kvcal-export.json"
#define SCALES "kv-scales.safetensors"
#define INDEX "model.safetensors.index.json"
#define CONFIG "config.json"

// In the order of writing: without the last, nothing loads the folder.
static const char *const own_files[] = {RECORD, SCALES, INDEX, CONFIG, NULL};

// As LAYER.self_attn.o_proj.weight is named, less its last two parts; or NULL.
static char *attention_name(const Checkpoint *checkpoint, const TensorNames *names, int layer) {
    for (const Layout *layout = names->layouts; layout->body; layout++) {
        g_autofree char *module =
            g_strdup_printf("%s%s.%d.%s", layout->body, names->layers, layer, names->attention_out);
        g_autofree char *weight = g_strconcat(module, ".weight", NULL);
        if (checkpoint_has(checkpoint, weight))
            return g_strndup(module, strrchr(module, '.') - module);
    }
    return NULL;
}

static bool add_side_scales(TensorFile *file, const char *name, const json_t *scales, int count, bool by_head) {
    g_autofree float *values = g_new0(float, count);
    for (int i = 0; i < count; i++) {
        values[i] = (float)json_number_value(json_array_get(scales, i));
        if (!(values[i] > 0 && isfinite(values[i])))
            return false;
    }
    tensor_file_add(file, name, matrix_dense(values, TYPE_F32, 1, count));
    if (by_head)
        json_object_set_new(json_object_get(file->header, name), "shape", json_pack("[iii]", count, 1, 1));
    return json_array_size(scales) == (size_t)count;
}

static bool add_scales(TensorFile *file, json_t *weight_map, const Checkpoint *checkpoint, Overlay overlay,
                       GError **error) {
    const ModelConfig *config = overlay.config;
    for (int place = 0; place < config->cached_count * SIDE_COUNT; place++) {
        int layer = config->cached_layers[place / SIDE_COUNT];
        const char *letter = side_letter(place % SIDE_COUNT);
        const json_t *scales = json_array_get(overlay.layers, place / SIDE_COUNT);
        g_autofree char *module = attention_name(checkpoint, &config->family->names, layer);
        if (!module)
            return fail_input(error, "%s lacks the attention weights of layer %d", overlay.model_folder, layer);
        g_autofree char *name = g_strdup_printf("%s.%s_scale", module, letter),
                        *beside = g_strdup_printf("%s.%s_proj.%s_scale", module, letter, letter),
                        *shared = g_strconcat(module, ".kv_scale", NULL);
        if (checkpoint_has(checkpoint, name) || checkpoint_has(checkpoint, beside) ||
            checkpoint_has(checkpoint, shared))
            return fail_input(error, "%s has scales for its KV cache already; serve it as it is", overlay.model_folder);
        if (json_array_size(overlay.layers) != (size_t)config->cached_count ||
            json_member_count(scales, "layer") != layer ||
            !add_side_scales(file, name, json_object_get(scales, letter), overlay.by_head ? config->kv_heads : 1,
                             overlay.by_head))
            return fail_input(error, "the scales do not fit %s, which has %d cached layers of %d KV heads",
                              overlay.model_folder, config->cached_count, config->kv_heads);
        json_object_set_new(weight_map, name, json_string(SCALES));
    }
    return true;
}

// The engines read the scales of an `fp8` checkpoint without being told.
static bool declare_scales(json_t *config, Overlay overlay, GError **error) {
    json_t *quantization = json_object_get(config, "quantization_config");
    if (!json_is_object(quantization))
        json_object_set_new(config, "quantization_config",
                            quantization =
                                json_pack("{ss ss ss s{} s[]}", "quant_method", "compressed-tensors", "format", "dense",
                                          "quantization_status", "frozen", "config_groups", "ignore"));
    const char *method = json_member_text(quantization, "quant_method", "");
    if (g_str_equal(method, "fp8") && !overlay.by_head)
        return true;
    if (!g_str_equal(method, "compressed-tensors"))
        return fail_input(error, "%s is quantized by %s, beside which no engine reads scales%s", overlay.model_folder,
                          method, g_str_equal(method, "fp8") ? " by head" : " for the KV cache");
    json_object_set_new(quantization, "kv_cache_scheme",
                        json_pack("{si ss ss sb sb}", "num_bits", 8, "type", "float", "strategy",
                                  overlay.by_head ? "attn_head" : "tensor", "symmetric", true, "dynamic", false));
    return true;
}

// A loader would take other weights, or Mistral's own configuration, in place of the index or config.json.
static bool is_linked_as_it_is(const char *name) {
    static const char *const left_out[] = {".safetensors", ".bin",           ".pt",        ".pth",
                                           ".gguf",        HUB_INDEX_SUFFIX, "params.json"};
    for (size_t i = 0; i < G_N_ELEMENTS(left_out); i++)
        if (g_str_has_suffix(name, left_out[i]))
            return false;
    return *name != '.' && !g_strv_contains(own_files, name);
}

// `links` gets each link's target by its name. Shards are renamed, as a model.safetensors would hide the index.
static bool list_links(json_t *links, json_t *weight_map, const Checkpoint *checkpoint, const char *folder,
                       GError **error) {
    g_autoptr(json_t) shards = checkpoint_shards(checkpoint);
    const char *path, *name;
    json_t *tensors, *tensor;
    json_object_foreach(shards, path, tensors) {
        if (!g_str_has_suffix(path, ".safetensors"))
            return fail_input(error, "an overlay needs weights in safetensors, unlike %s; save them so first", path);
        g_autofree char *link = g_strdup_printf("weights-%05zu.safetensors", json_object_size(links) + 1);
        json_object_set_new(links, link, json_string(path));
        json_object_foreach(tensors, name, tensor)
            json_object_set_new(weight_map, name, json_string(link));
    }
    g_autoptr(GDir) listing = g_dir_open(folder, 0, NULL);
    if (!listing)
        return fail_input(error, "cannot list %s: %s", folder, g_strerror(errno));
    while ((name = g_dir_read_name(listing))) {
        g_autofree char *target = g_build_filename(folder, name, NULL);
        if (is_linked_as_it_is(name) && g_file_test(target, G_FILE_TEST_IS_REGULAR))
            json_object_set_new(links, name, json_string(target));
    }
    return true;
}

static bool make_room(const char *path, const char *record, bool force, GError **error) {
    if (!file_make_folder(path, error))
        return false;
    g_autofree char *record_path = g_build_filename(path, RECORD, NULL), *earlier = NULL;
    g_file_get_contents(record_path, &earlier, NULL, NULL);
    g_autoptr(GDir) listing = g_dir_open(path, 0, NULL);
    if (!listing)
        return fail_input(error, "cannot list %s: %s", path, g_strerror(errno));
    g_autoptr(GPtrArray) old = g_ptr_array_new_with_free_func(g_free);
    for (const char *name; (name = g_dir_read_name(listing));) {
        char *file = g_build_filename(path, name, NULL);
        g_ptr_array_add(old, file);
        if (!earlier || !(g_strv_contains(own_files, name) || g_file_test(file, G_FILE_TEST_IS_SYMLINK)))
            return fail_input(error, "%s holds %s, which is no part of an overlay; choose another --out", path, name);
    }
    if (earlier && !force && !g_str_equal(earlier, record))
        return fail_input(error, "%s holds another overlay; choose another --out, or pass --force to replace it", path);
    for (guint i = 0; i < old->len; i++)
        if (!g_str_equal(old->pdata[i], record_path) && unlink(old->pdata[i]) != 0)
            return fail_run(error, "cannot remove %s: %s", (const char *)old->pdata[i], g_strerror(errno));
    return true;
}

static bool write_file(const char *folder, const char *name, const void *content, size_t size, GError **error) {
    g_autofree char *path = g_build_filename(folder, name, NULL);
    return file_replace(path, content, size, error);
}

static bool write_json(const char *folder, const char *name, const json_t *value, GError **error) {
    g_autofree char *text = json_file_text(value);
    return write_file(folder, name, text, strlen(text), error);
}

static bool write_links(const char *folder, json_t *links, GError **error) {
    const char *name;
    json_t *target;
    json_object_foreach(links, name, target) {
        g_autofree char *path = g_build_filename(folder, name, NULL);
        if (symlink(json_string_value(target), path) != 0)
            return fail_run(error, "cannot link %s: %s", path, g_strerror(errno));
    }
    return true;
}

bool overlay_write(const char *path, Overlay overlay, bool force, GError **error) {
    g_autofree char *folder = realpath(overlay.model_folder, NULL);
    if (!folder)
        return fail_input(error, "cannot find %s: %s", overlay.model_folder, g_strerror(errno));
    if (file_lies_in(path, folder))
        return fail_input(error, "%s is in the model's own folder, which stays untouched; choose another --out", path);
    g_autofree char *config_path = g_build_filename(folder, CONFIG, NULL), *record = json_file_text(overlay.record);
    g_autoptr(json_t) config = json_file_read(config_path, error), links = json_object(),
                      index = json_pack("{s{} s{}}", "metadata", "weight_map");
    g_autoptr(Checkpoint) checkpoint = config ? checkpoint_open(folder, error) : NULL;
    json_t *weight_map = json_object_get(index, "weight_map");
    TensorFile file = tensor_file_new();
    json_object_set_new(file.header, "__metadata__", json_pack("{ss}", "format", "pt"));
    bool ready = checkpoint && list_links(links, weight_map, checkpoint, folder, error) &&
                 add_scales(&file, weight_map, checkpoint, overlay, error) && declare_scales(config, overlay, error);
    g_autoptr(GBytes) scales = tensor_file_finish(&file);
    return ready && make_room(path, record, force, error) && write_json(path, RECORD, overlay.record, error) &&
           write_links(path, links, error) &&
           write_file(path, SCALES, g_bytes_get_data(scales, NULL), g_bytes_get_size(scales), error) &&
           write_json(path, INDEX, index, error) && write_json(path, CONFIG, config, error);
}
