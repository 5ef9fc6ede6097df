#include "cache/setting.h"

#include <stdlib.h>

static Format parsed(const char *name) {
    Format format;
    if (!format_parse(&format, name, NULL))
        g_error("an engine's %s names no format", name);
    return format;
}

static Format format_of(const char *name, const Setting *setting, Side side, const ModelConfig *config) {
    Format format = parsed(name);
    bool latent = config_has_latent(config);
    if (((setting->engine->rotation == ROTATES_BY_DEFAULT && !latent) || setting->sides[side].rotation_requested) &&
        format.bits < 16 && config->head_size % ENGINE_ROTATION_MIN == 0) {
        format.rotated = true;
        format.rotation_limit = latent ? ENGINE_ROTATION_MIN : setting->engine->rotation_limits[side];
    }
    return format;
}

static bool is_cast(Format format) {
    return format.bits >= 16 || format.kind == FORMAT_E4M3 || format.kind == FORMAT_E5M2;
}

static bool leaves_layer_alone(const ServingEngine *engine, const EngineType *type, const ModelConfig *config,
                               int layer) {
    int ends = config_has_delta(config) ? 0 : MIN(type->exact_end_layers, config->layers / 2);
    return layer < ends || layer >= config->layers - ends || (engine->keeps_sliding_layers && config->windows[layer]);
}

static char *obstacle_of(const Setting *setting, Side side, const EngineType *type, Format format,
                         const ModelConfig *config) {
    const ServingEngine *engine = setting->engine;
    int head_size = config->head_size;
    if (config_has_latent(config) && !engine->codes_latents && !is_cast(format))
        return g_strdup_printf("kvcal does not simulate %s's %s for latent attention", engine->name, type->name);
    if (head_size < engine->smallest_head)
        return g_strdup_printf("%s needs a head size of at least %d, not %d", engine->name, engine->smallest_head,
                               head_size);
    if (type->needs_power_of_two && head_size & (head_size - 1))
        return g_strdup_printf("its rotation needs a head size that is a power of two, not %d", head_size);
    if (setting->sides[side].rotation_requested && head_size % ENGINE_ROTATION_MIN)
        return g_strdup_printf("its rotation needs a head size that is a multiple of %d, not %d", ENGINE_ROTATION_MIN,
                               head_size);
    return NULL;
}

static void set_layers(Arm *arm, const Setting *setting, Side side, const EngineType *type, int first, int end) {
    const ModelConfig *config = arm->config;
    if (first >= end)
        return;
    Format format = format_of(side == SIDE_VALUES && type->values ? type->values : type->keys, setting, side, config);
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        if (cell.side == side && cell.layer >= first && cell.layer < end &&
            !leaves_layer_alone(setting->engine, type, config, cell.layer))
            arm->formats[number] = format;
    }
    // With latent attention an engine rounds queries that it has carried into the latent's space, which no pass has.
    const char *queries = type->query_format ? type->query_format : setting->engine->query_format;
    if (side == SIDE_KEYS && format.bits < 16 && queries && !config_has_latent(config))
        arm->query_format = format_of(queries, setting, side, config);
    if (!arm->obstacle)
        arm->obstacle = obstacle_of(setting, side, type, format, config);
}

static void raise_unit(Arm *arm, const ServingEngine *engine, int unit) {
    const ModelConfig *config = arm->config;
    Format wide = parsed(engine->has_wide_heads ? engine_usual_type(engine)->keys : "ref");
    Cell cell = engine->has_wide_heads ? cell_at(config, unit) : (Cell){.layer = unit};
    for (Side side = 0; side < SIDE_COUNT; side++)
        for (int head = 0; head < side_heads(config, side); head++)
            if (!engine->has_wide_heads || head == cell.head)
                arm->formats[cell_number(config, (Cell){cell.layer, side, head})] = wide;
}

Arm *setting_arm(const Setting *setting, const ModelConfig *config) {
    Arm *arm = arm_reference(config);
    for (Side side = 0; side < SIDE_COUNT; side++) {
        const SideSetting *own = &setting->sides[side];
        set_layers(arm, setting, side, own->type, 0, config->layers);
        set_layers(arm, setting, side, own->first.type, 0, own->first.layers);
        set_layers(arm, setting, side, own->last.type, config->layers - own->last.layers, config->layers);
    }
    for (int i = 0; i < setting->raised_count; i++)
        raise_unit(arm, setting->engine, setting->raised[i]);
    g_free(arm->name);
    arm->name = setting_name(setting);
    arm->setting = g_strdup(arm->name);
    return arm;
}

bool engine_can_request_rotation(const ServingEngine *engine, const EngineType *type) {
    return engine->rotation == ROTATES_ON_REQUEST && type->keys && parsed(type->keys).bits < 16;
}

Setting setting_uniform(const ServingEngine *engine, const EngineType *type, const ModelConfig *config) {
    SideSetting side = {.type = type,
                        .rotation_requested =
                            engine_can_request_rotation(engine, type) && config->head_size % ENGINE_ROTATION_MIN == 0};
    return (Setting){.engine = engine, .sides = {side, side}};
}

static int compare_ints(const void *first, const void *second) {
    return *(const int *)first - *(const int *)second;
}

static void append_skipped_layers(GString *text, const Setting *setting, const char *start, const char *separator) {
    if (!setting->raised_count || !setting->engine->skip_flag)
        return;
    g_autofree int *layers = g_memdup2(setting->raised, setting->raised_count * sizeof *layers);
    qsort(layers, setting->raised_count, sizeof *layers, compare_ints);
    for (int i = 0; i < setting->raised_count; i++)
        g_string_append_printf(text, "%s%d", i ? separator : start, layers[i]);
}

static char *side_name(SideSetting side) {
    GString *name = g_string_new(NULL);
    if (side.first.layers)
        g_string_append_printf(name, "%dx%s-", side.first.layers, side.first.type->name);
    g_string_append_printf(name, "%s%s", side.type->name, side.rotation_requested ? "_rot" : "");
    if (side.last.layers)
        g_string_append_printf(name, "-%dx%s", side.last.layers, side.last.type->name);
    return g_string_free(name, FALSE);
}

char *setting_name(const Setting *setting) {
    g_autofree char *keys = side_name(setting->sides[SIDE_KEYS]), *values = side_name(setting->sides[SIDE_VALUES]);
    GString *name = g_string_new(NULL);
    g_string_printf(name, "%s:%s", setting->engine->name, keys);
    if (!g_str_equal(keys, values))
        g_string_append_printf(name, "/%s", values);
    append_skipped_layers(name, setting, "+skip", ".");
    if (setting->raised_count && setting->engine->has_wide_heads)
        g_string_append_printf(name, "+wide%d", setting->raised_count);
    return g_string_free(name, FALSE);
}

char *setting_flags(const Setting *setting) {
    const ServingEngine *engine = setting->engine;
    GString *flags = g_string_new(engine->first_flags);
    for (Side side = 0; side < SIDE_COUNT && engine->type_flags[side]; side++) {
        const SideSetting *own = &setting->sides[side];
        if (own->type->offer == OFFER_DEFAULT)
            break;
        g_string_append_printf(flags, "%s%s%s", engine->type_flags[side],
                               own->type->unscaled ? own->type->unscaled : own->type->name,
                               own->rotation_requested ? engine->rotation_flags[side] : "");
        if (own->first.layers)
            g_string_append_printf(flags, " -ct%s-first %s,%d", side_letter(side), own->first.type->name,
                                   own->first.layers);
        if (own->last.layers)
            g_string_append_printf(flags, " -ct%s-last %s,%d", side_letter(side), own->last.type->name,
                                   own->last.layers);
    }
    append_skipped_layers(flags, setting, engine->skip_flag, " ");
    return g_string_free(flags, FALSE);
}

bool setting_needs_build(const Setting *setting) {
    const EngineType *keys = setting->sides[SIDE_KEYS].type;
    return setting->engine->build_flag && (keys != setting->sides[SIDE_VALUES].type || keys->offer == OFFER_BUILD);
}

Arm *engine_offered_arm(const ServingEngine *engine, const EngineType *type, const ModelConfig *config,
                        char **obstacle) {
    if (type->offer == OFFER_NEVER)
        return NULL;
    Setting setting = setting_uniform(engine, type, config);
    g_autoptr(Arm) arm = setting_arm(&setting, config);
    g_autofree char *reason = arm_obstacle(arm);
    if (!reason)
        return g_steal_pointer(&arm);
    if (obstacle && !*obstacle)
        *obstacle = g_steal_pointer(&reason);
    return NULL;
}
