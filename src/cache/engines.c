#include "cache/engines.h"

#include "cache/engine_table.h"

// One side's setting.
typedef struct {
    const EngineType *type;
    bool rotation_requested;
} Choice;

static Format unrotated(const ServingEngine *engine, const EngineType *type, Side side) {
    Format format;
    if (!format_parse(&format, side == SIDE_VALUES && type->values ? type->values : type->keys, NULL))
        g_error("%s's %s names no format", engine->name, type->name);
    return format;
}

static Format format_of(const ServingEngine *engine, Choice choice, Side side, const ModelConfig *config) {
    Format format = unrotated(engine, choice.type, side);
    bool latent = config_has_latent(config);
    if (((engine->rotation == ROTATES_BY_DEFAULT && !latent) || choice.rotation_requested) && format.bits < 16 &&
        config->head_size % ENGINE_ROTATION_MIN == 0) {
        format.rotated = true;
        format.rotation_limit = latent ? ENGINE_ROTATION_MIN : engine->rotation_limits[side];
    }
    return format;
}

// Engines hold the rotary key and the latent as one vector.
static bool has_type_per_side(const ServingEngine *engine, const ModelConfig *config) {
    return engine->has_type_per_side && !config_has_latent(config);
}

static bool is_cast(Format format) {
    return format.bits >= 16 || format.kind == FORMAT_E4M3 || format.kind == FORMAT_E5M2;
}

static bool leaves_layer_alone(const ServingEngine *engine, const EngineType *type, const ModelConfig *config,
                               int layer) {
    int ends = config_has_delta(config) ? 0 : MIN(type->exact_end_layers, config->layers / 2);
    return layer < ends || layer >= config->layers - ends || (engine->keeps_sliding_layers && config->windows[layer]);
}

static char *obstacle_of(const ServingEngine *engine, Choice choice, int head_size) {
    if (head_size < engine->smallest_head)
        return g_strdup_printf("%s needs a head size of at least %d, not %d", engine->name, engine->smallest_head,
                               head_size);
    if (choice.type->needs_power_of_two && head_size & (head_size - 1))
        return g_strdup_printf("its rotation needs a head size that is a power of two, not %d", head_size);
    if (choice.rotation_requested && head_size % ENGINE_ROTATION_MIN)
        return g_strdup_printf("its rotation needs a head size that is a multiple of %d, not %d", ENGINE_ROTATION_MIN,
                               head_size);
    return NULL;
}

static void set_side(Arm *arm, const ServingEngine *engine, Choice choice, Side side) {
    const ModelConfig *config = arm->config;
    Format format = format_of(engine, choice, side, config);
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        if (cell.side == side && !leaves_layer_alone(engine, choice.type, config, cell.layer))
            arm->formats[number] = format;
    }
    // With latent attention an engine rounds queries that it has carried into the latent's space, which no pass has.
    if (side == SIDE_KEYS && format.bits < 16 && engine->query_format && !config_has_latent(config))
        arm->query_format =
            format_of(engine, (Choice){&(EngineType){.keys = engine->query_format}, format.rotated}, side, config);
    if (!arm->obstacle && config_has_latent(config) && !engine->codes_latents && !is_cast(format))
        arm->obstacle =
            g_strdup_printf("kvcal does not simulate %s's %s for latent attention", engine->name, choice.type->name);
    if (!arm->obstacle)
        arm->obstacle = obstacle_of(engine, choice, config->head_size);
}

static bool can_request_rotation(const ServingEngine *engine, const EngineType *type) {
    return engine->rotation == ROTATES_ON_REQUEST && type->keys && unrotated(engine, type, SIDE_KEYS).bits < 16;
}

static bool read_choice(Choice *choice, const ServingEngine *engine, const char *name, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    for (const EngineType *type = engine->types; type->name; type++) {
        g_autofree char *rotated = g_strconcat(type->name, "_rot", NULL);
        *choice = (Choice){type, can_request_rotation(engine, type) && g_str_equal(name, rotated)};
        if (choice->rotation_requested || g_str_equal(name, type->name))
            return type->keys || fail_input(error, "kvcal does not simulate %s's %s", engine->name, name);
        if (type->keys)
            g_string_append_printf(known, "%s%s", known->len ? ", " : "", type->name);
    }
    return fail_input(error, "unknown cache type \"%s\" of %s; there are %s%s", name, engine->name, known->str,
                      engine->rotation == ROTATES_ON_REQUEST ? ", the quantized ones also with _rot" : "");
}

static const ServingEngine *find_engine(const char *name, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    for (const ServingEngine *engine = serving_engines; engine->name; engine++) {
        if (g_str_equal(name, engine->name))
            return engine;
        g_string_append_printf(known, "%s:, ", engine->name);
    }
    error_set(error, EXIT_BAD_INPUT, "unknown engine \"%s\"; an arm can start with %sor plan:", name, known->str);
    return NULL;
}

Arm *engine_arm_parse(const char *text, const ModelConfig *config, GError **error) {
    g_auto(GStrv) halves = g_strsplit(text, ":", 2), names = g_strsplit(halves[1], "/", SIDE_COUNT);
    const ServingEngine *engine = find_engine(halves[0], error);
    const char *keys_name = names[0] ? names[0] : "", *values_name = names[0] && names[1] ? names[1] : keys_name;
    Choice keys, values;
    if (!engine || !read_choice(&keys, engine, keys_name, error) || !read_choice(&values, engine, values_name, error))
        return NULL;
    if ((keys.type != values.type || keys.rotation_requested != values.rotation_requested) &&
        !has_type_per_side(engine, config)) {
        error_set(error, EXIT_BAD_INPUT, "%s has one type for both %s, unlike %s", engine->name,
                  config_has_latent(config) ? "the rotary key and the latent" : "keys and values", text);
        return NULL;
    }
    Arm *arm = arm_reference(config);
    set_side(arm, engine, keys, SIDE_KEYS);
    set_side(arm, engine, values, SIDE_VALUES);
    return arm;
}

// Formats that are equal after this do the same to heads of that size. `loosely` also overlooks how ggml rounds ties
// and scales, and the size of a rotation.
static Format plainest(Format format, int head_size, bool loosely) {
    format.rotation_limit = loosely ? 0 : format_rotation(format, head_size);
    format.group = format.group ? format.group : head_size;
    format.kind = loosely && format.kind == FORMAT_ABSMAX ? FORMAT_GGML_SIGNED : format.kind;
    return format;
}

static bool holds_side(const Arm *arm, const ServingEngine *engine, Choice choice, Side side, bool loosely) {
    const ModelConfig *config = arm->config;
    if (!choice.type->keys || (choice.rotation_requested && !can_request_rotation(engine, choice.type)))
        return false;
    g_autoptr(Arm) own = arm_reference(config);
    set_side(own, engine, choice, side);
    for (int cell = 0; cell < cell_count(config); cell++)
        if (cell_at(config, cell).side == side &&
            !format_equal(plainest(arm->formats[cell], config->head_size, loosely),
                          plainest(own->formats[cell], config->head_size, loosely)))
            return false;
    return !own->obstacle;
}

// The first choice that holds the sides from `first` to `last`, by its name; or NULL.
static char *find_choice(const Arm *arm, const ServingEngine *engine, Side first, Side last, bool loosely) {
    for (const EngineType *type = engine->types; type->name; type++)
        for (int rotated = 0; rotated < 2; rotated++)
            if (holds_side(arm, engine, (Choice){type, rotated}, first, loosely) &&
                holds_side(arm, engine, (Choice){type, rotated}, last, loosely))
                return g_strconcat(type->name, rotated ? "_rot" : "", NULL);
    return NULL;
}

static char *find_types(const Arm *arm, const ServingEngine *engine, bool loosely) {
    char *both = find_choice(arm, engine, SIDE_KEYS, SIDE_VALUES, loosely);
    if (both || !has_type_per_side(engine, arm->config))
        return both;
    g_autofree char *keys = find_choice(arm, engine, SIDE_KEYS, SIDE_KEYS, loosely),
                    *values = find_choice(arm, engine, SIDE_VALUES, SIDE_VALUES, loosely);
    return keys && values ? g_strconcat(keys, "/", values, NULL) : NULL;
}

const char *engines_that_load(const Arm *arm) {
    if (arm_first_layer(arm) == arm->config->layers && arm_bits(arm, 1) == 16)
        return "all";
    g_autoptr(GString) text = g_string_new(NULL);
    for (int loosely = 0; loosely < 2 && !text->len && !arm->spared.sinks && !arm->spared.recent; loosely++)
        for (const ServingEngine *engine = serving_engines; engine->name; engine++) {
            g_autofree char *types = find_types(arm, engine, loosely);
            if (types)
                g_string_append_printf(text, "%s%s (%s)",
                                       text->len ? ", "
                                       : loosely ? "nearly "
                                                 : "",
                                       engine->name, types);
        }
    return text->len ? g_intern_string(text->str) : NULL;
}
