#include "cache/engines.h"

#include <string.h>

#include "base/words.h"
#include "cache/setting.h"

static bool read_type(SideSetting *side, const ServingEngine *engine, const char *name, GError **error) {
    g_autoptr(GString) known = g_string_new(NULL);
    Guess guess = guess_new(name);
    for (const EngineType *type = engine->types; type->name; type++) {
        g_autofree char *rotated = g_strconcat(type->name, "_rot", NULL);
        side->type = type;
        side->rotation_requested = engine_can_request_rotation(engine, type) && g_str_equal(name, rotated);
        if (side->rotation_requested || g_str_equal(name, type->name))
            return type->keys || fail_input(error, "kvcal does not simulate %s's %s", engine->name, name);
        guess_consider(&guess, type->name);
        if (type->keys)
            g_string_append_printf(known, "%s%s", known->len ? ", " : "", type->name);
    }
    g_autofree char *hint = guess_hint(&guess);
    return fail_input(error, "unknown cache type \"%s\" of %s%s; there are %s%s", name, engine->name, hint, known->str,
                      engine->rotation == ROTATES_ON_REQUEST ? ", the quantized ones also with _rot" : "");
}

static bool read_band(Band *band, const ServingEngine *engine, const char *text, const ModelConfig *config,
                      GError **error) {
    if (!engine->has_bands || config_has_latent(config))
        return fail_input(error, "%s has one type for all layers%s", engine->name,
                          engine->has_bands ? " of latent attention" : "");
    g_auto(GStrv) halves = g_strsplit(text, "x", 2);
    guint64 layers;
    SideSetting inner;
    if (!halves[0] || !halves[1] || !g_ascii_string_to_unsigned(halves[0], 10, 1, config->layers, &layers, NULL))
        return fail_input(error, "\"%s\" is no band: write 1 to %d layers and a type, as in 1xq8_0", text,
                          config->layers);
    if (!read_type(&inner, engine, halves[1], error))
        return false;
    *band = (Band){inner.type, (int)layers};
    return !inner.rotation_requested || fail_input(error, "_rot follows only the middle type, and holds for the bands");
}

// [NxTYPE-]TYPE[-MxTYPE]
static bool read_side(SideSetting *side, const ServingEngine *engine, const char *text, const ModelConfig *config,
                      GError **error) {
    g_auto(GStrv) parts = g_strsplit(text, "-", 3);
    int count = (int)g_strv_length(parts), middle = count == 3 || (count == 2 && g_ascii_isdigit(*text));
    return (!middle || read_band(&side->first, engine, parts[0], config, error)) &&
           read_type(side, engine, count ? parts[middle] : "", error) &&
           (middle + 1 >= count || read_band(&side->last, engine, parts[middle + 1], config, error));
}

static bool read_skipped_layers(GArray *layers, const ServingEngine *engine, const char *text,
                                const ModelConfig *config, GError **error) {
    if (!engine->skip_flag || config_has_latent(config))
        return fail_input(error, "%s cannot skip layers%s", engine->name,
                          engine->skip_flag ? " of latent attention" : "");
    g_auto(GStrv) words = g_strsplit(*text ? text : ".", ".", -1);
    for (char **word = words; *word; word++) {
        guint64 layer;
        if (!g_ascii_string_to_unsigned(*word, 10, 0, config->layers - 1, &layer, NULL) ||
            !config_layer_is_cached(config, (int)layer))
            return fail_input(error, "+skip has \"%s\", but takes layers with a KV cache, as in +skip%d.%d", *word,
                              config->cached_layers[0], config->cached_layers[config->cached_count - 1]);
        g_array_append_vals(layers, &(int){(int)layer}, 1);
    }
    return true;
}

static bool check_sides(const Setting *setting, const char *text, const ModelConfig *config, GError **error) {
    const ServingEngine *engine = setting->engine;
    const SideSetting *keys = &setting->sides[SIDE_KEYS], *values = &setting->sides[SIDE_VALUES];
    if (keys->type == values->type && keys->rotation_requested == values->rotation_requested)
        return true;
    if (!engine_has_type_per_side(engine, config))
        return fail_input(error, "%s has one type for both %s, unlike %s", engine->name,
                          config_has_latent(config) ? "the rotary key and the latent" : "keys and values", text);
    return (keys->type->offer != OFFER_DEFAULT && values->type->offer != OFFER_DEFAULT) ||
           fail_input(error, "%s quantizes both sides or neither, unlike %s", engine->name, text);
}

Arm *engine_arm_parse(const char *text, const ModelConfig *config, GError **error) {
    g_auto(GStrv) skips = g_strsplit(text, "+skip", 2), halves = g_strsplit(*skips, ":", 2);
    g_auto(GStrv) names = g_strsplit(halves[0] && halves[1] ? halves[1] : "", "/", SIDE_COUNT);
    const char *keys = names[0] ? names[0] : "", *values = names[0] && names[1] ? names[1] : keys;
    Setting setting = {.engine = engine_find(halves[0] ? halves[0] : "", error)};
    g_autoptr(GArray) skipped = g_array_new(FALSE, FALSE, sizeof(int));
    if (!setting.engine || !read_side(&setting.sides[SIDE_KEYS], setting.engine, keys, config, error) ||
        !read_side(&setting.sides[SIDE_VALUES], setting.engine, values, config, error) ||
        (skips[1] && !read_skipped_layers(skipped, setting.engine, skips[1], config, error)) ||
        !check_sides(&setting, text, config, error))
        return NULL;
    setting.raised = (const int *)skipped->data;
    setting.raised_count = (int)skipped->len;
    return setting_arm(&setting, config);
}

// Formats that are equal after this do the same to heads of that size. `loosely` also overlooks how ggml rounds ties
// and scales, and the size of a rotation.
static Format plainest(Format format, int head_size, bool loosely) {
    format.rotation_limit = loosely ? 0 : format_rotation(format, head_size);
    format.group = format.group ? format.group : head_size;
    format.kind = loosely && format.kind == FORMAT_ABSMAX ? FORMAT_GGML_SIGNED : format.kind;
    return format;
}

static bool holds_side(const Arm *arm, const ServingEngine *engine, SideSetting choice, Side side, bool loosely) {
    const ModelConfig *config = arm->config;
    if (!choice.type->keys || choice.type->offer == OFFER_DEFAULT ||
        (choice.rotation_requested && !engine_can_request_rotation(engine, choice.type)))
        return false;
    g_autoptr(Arm) own = setting_arm(&(Setting){.engine = engine, .sides = {choice, choice}}, config);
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
            if (holds_side(arm, engine, (SideSetting){.type = type, .rotation_requested = rotated}, first, loosely) &&
                holds_side(arm, engine, (SideSetting){.type = type, .rotation_requested = rotated}, last, loosely))
                return g_strconcat(type->name, rotated ? "_rot" : "", NULL);
    return NULL;
}

static char *find_types(const Arm *arm, const ServingEngine *engine, bool loosely) {
    char *both = find_choice(arm, engine, SIDE_KEYS, SIDE_VALUES, loosely);
    if (both || !engine_has_type_per_side(engine, arm->config))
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
    if (!text->len && arm->setting && !arm->spared.sinks && !arm->spared.recent)
        g_string_append_len(text, arm->setting, (gssize)strcspn(arm->setting, ":"));
    return text->len ? g_intern_string(text->str) : NULL;
}
