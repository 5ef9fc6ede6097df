#include "cache/arm.h"

Arm *arm_uniform(const char *name, const ModelConfig *config, Format keys, Format values) {
    Arm *arm = g_new(Arm, 1);
    *arm = (Arm){.name = g_strdup(name), .config = config, .formats = g_new(Format, cell_count(config))};
    for (int cell = 0; cell < cell_count(config); cell++)
        arm->formats[cell] = cell_at(config, cell).side == SIDE_KEYS ? keys : values;
    return arm;
}

Arm *arm_reference(const ModelConfig *config) {
    Format exact = {.kind = FORMAT_EXACT, .bits = 16};
    return arm_uniform("ref", config, exact, exact);
}

void arm_free(Arm *arm) {
    if (!arm)
        return;
    g_free(arm->name);
    g_free(arm->formats);
    g_bytes_unref(arm->tables);
    g_free(arm->scales);
    g_free(arm->setting);
    g_free(arm->obstacle);
    g_free(arm);
}

GPtrArray *arm_list_new(void) {
    return g_ptr_array_new_with_free_func((GDestroyNotify)arm_free);
}

int arm_count_kind(const Arm *arm, int layer, Side side, FormatKind kind) {
    int count = 0;
    for (int head = 0; head < side_heads(arm->config, side); head++)
        count += arm->formats[cell_number(arm->config, (Cell){layer, side, head})].kind == kind;
    return count;
}

bool arm_needs_scales(const Arm *arm) {
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        if (format_scale_count(arm->formats[cell]))
            return true;
    return false;
}

int arm_first_layer(const Arm *arm) {
    int layer = 0;
    while (layer < arm->config->layers &&
           (!config_layer_is_cached(arm->config, layer) ||
            (arm_is_exact(arm, layer, SIDE_KEYS) && arm_is_exact(arm, layer, SIDE_VALUES))))
        layer++;
    return layer;
}

char *arm_obstacle(const Arm *arm) {
    char *obstacle = g_strdup(arm->obstacle);
    for (int cell = 0; cell < cell_count(arm->config) && !obstacle; cell++)
        obstacle =
            format_obstacle(arm->formats[cell], arm->config->head_size, cell_at(arm->config, cell).side == SIDE_KEYS);
    return obstacle;
}

static int64_t tokens_held(const ModelConfig *config, int cell, int64_t length) {
    int window = config->windows[cell_at(config, cell).layer];
    return window ? MIN(window, length) : length;
}

PackedShape layer_shape(const ModelConfig *config, int layer, Spared spared, int64_t capacity) {
    return (PackedShape){config->head_size, spared.sinks, spared.recent, config->windows[layer], capacity};
}

int64_t cell_bytes(const ModelConfig *config, int cell, Format format, Spared spared, int64_t length) {
    Cell place = cell_at(config, cell);
    PackedCell packed = {.format = format, .spared = format_spared(format), .keys = place.side == SIDE_KEYS};
    return packed_cell_bytes(layer_shape(config, place.layer, spared, length), &packed);
}

int64_t cache_values(const ModelConfig *config, int64_t length) {
    int64_t values = 0;
    for (int cell = 0; cell < cell_count(config); cell++)
        values += tokens_held(config, cell, length) * config->head_size;
    return values;
}

int64_t arm_bytes(const Arm *arm, int64_t length) {
    int64_t bytes = 0;
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        bytes += cell_bytes(arm->config, cell, arm->formats[cell], arm->spared, length);
    return bytes;
}

int64_t arm_fixed_bytes(const Arm *arm) {
    int64_t bytes = 0;
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        bytes += format_fixed_bytes(arm->formats[cell], arm->config->head_size);
    // A dictionary has each magnitude twice in f16, and any other scale is one f32.
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        bytes += cell_at(arm->config, cell).head ? 0 : 4 * format_scale_count(arm->formats[cell]);
    return bytes;
}

double arm_bits(const Arm *arm, int64_t length) {
    return 8.0 * (double)arm_bytes(arm, length) / (double)cache_values(arm->config, length);
}
