#include "cache/arm_list.h"
#include "cache/plugin.h"
#include "kernels/cpu/cpu.h"
#include "library/handles.h"

KvcalStatus kvcal_load_plugin(const char *path) {
    g_autoptr(GError) error = NULL;
    return status_of(check_given(path, "path", &error) && plugin_load(path, &error), &error);
}

static bool read_config(ModelConfig *config, const char *text, GError **error) {
    json_error_t cause = {.text = "not an object"};
    g_autoptr(json_t) settings = json_parse(text, strlen(text), 0, &cause);
    if (!json_is_object(settings))
        return fail_input(error, "config_json must be the text of a config.json: %s", cause.text);
    return config_from_json(config, settings, error) &&
           (!config->family->has_encoder ||
            fail_input(error, "%s is an encoder-decoder; libkvcal needs a decoder-only model",
                       config->family->model_type));
}

static bool read_arm(KvcalArm *own, const char *name, GError **error) {
    own->arm = arm_parse(name, &own->config, error);
    own->device = own->arm ? cpu_open_fastest(error) : NULL;
    own->empty = own->device ? packed_cache_new(own->device, own->arm, TYPE_F32, 1, error) : NULL;
    return own->empty != NULL;
}

KvcalStatus kvcal_arm_open(KvcalArm **arm, const char *config_json, const char *name) {
    g_autoptr(GError) error = NULL;
    if (!check_given(arm, "arm", &error))
        return status_of(false, &error);
    *arm = g_atomic_rc_box_new0(KvcalArm);
    bool done = check_given(config_json, "config_json", &error) && check_given(name, "name", &error) &&
                read_config(&(*arm)->config, config_json, &error) && read_arm(*arm, name, &error);
    if (!done)
        g_clear_pointer(arm, kvcal_arm_close);
    return status_of(done, &error);
}

static void clear_arm(void *box) {
    KvcalArm *own = box;
    packed_cache_free(own->empty);
    if (own->device)
        own->device->ops.close(own->device);
    arm_free(own->arm);
}

void kvcal_arm_close(KvcalArm *arm) {
    if (arm)
        g_atomic_rc_box_release_full(arm, clear_arm);
}

int kvcal_arm_layer_count(const KvcalArm *arm) {
    return arm ? arm->config.layers : 0;
}

static KvcalLayer shape_of(const ModelConfig *config, int layer) {
    int keys = side_width(config, SIDE_KEYS), values = side_width(config, SIDE_VALUES);
    bool latent = config_has_latent(config);
    return (KvcalLayer){.head_size = config->head_size,
                        .key_width = keys,
                        .value_width = values,
                        .query_width = config->heads * (latent ? keys + values : config->head_size),
                        .out_width = config->heads * (latent ? values : config->head_size),
                        .window = config->windows[layer],
                        .latent = latent};
}

bool library_layer_shape(KvcalLayer *shape, const KvcalArm *arm, int layer, GError **error) {
    if (layer < 0 || layer >= arm->config.layers)
        return fail_input(error, "there is no layer %d: the model has %d", layer, arm->config.layers);
    *shape = config_layer_is_cached(&arm->config, layer) ? shape_of(&arm->config, layer) : (KvcalLayer){0};
    return true;
}

KvcalStatus kvcal_arm_layer(const KvcalArm *arm, int layer, KvcalLayer *shape) {
    g_autoptr(GError) error = NULL;
    return status_of(check_given(arm, "arm", &error) && check_given(shape, "shape", &error) &&
                         library_layer_shape(shape, arm, layer, &error),
                     &error);
}
