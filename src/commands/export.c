#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "commands/commands.h"
#include "hub/hub.h"
#include "output/engine_results.h"
#include "output/folder.h"
#include "output/overlay.h"
#include "report/settings_table.h"

typedef struct {
    const Options *options;
    json_t *summary, *listed, *setting; // the engine's entry in the summary, and its recommended setting
    const ServingEngine *engine;
    const char *out;
    GString *text; // for the user, once all is written
} Export;

// Takes over the line, which may be NULL.
static void say(const Export *export, char *line) {
    if (line)
        g_string_append_printf(export->text, "%s\n", line);
    g_free(line);
}

static bool find_setting(Export *export, GError **error) {
    const Options *options = export->options;
    const char *name = options->engine ? options->engine : json_member_text(export->summary, "engine", NULL);
    if (!json_object_get(export->summary, "engines"))
        return fail_input(error, "%s holds no prices; they come from calibrate with --sensitivity gradient or exact",
                          options->folder);
    if (!name)
        return fail_input(error, "export needs --engine, as %s was made without one", options->folder);
    export->engine = engine_find(name, error);
    if (!export->engine)
        return false;
    name = export->engine->name;
    export->listed = summary_engine(export->summary, name);
    export->setting = summary_marked(export->listed, "recommended");
    const char *obstacle = json_member_text(export->listed, "obstacle", NULL);
    if (obstacle)
        return fail_input(error, "%s has no quantized cache for this model: %s", name, obstacle);
    if (options->head_scales && !export->engine->has_head_scales)
        return fail_input(error, "%s reads no scales by head", name);
    if ((options->out || options->force || options->model) && !export->engine->scaled_families &&
        (options->model || !export->engine->has_wide_heads))
        return fail_input(error, "the export for %s takes no --%s", name,
                          options->model ? "model"
                          : options->out ? "out: it is only flags"
                                         : "force: it is only flags");
    return export->setting ||
           fail_input(error, "no setting of %s is safe; `allocate %s --engine %s --bits N` picks one all the same",
                      name, options->folder, name);
}

static bool write_allocation(const Export *export, GError **error) {
    const json_t *allocation = json_object_get(export->setting, "bit_allocation");
    if (!json_is_object(allocation))
        return fail_input(error, "%s/summary.json lacks the setting's bit_allocation", export->options->folder);
    g_autofree char *path = g_build_filename(export->out, "bit_allocation.json", NULL),
                    *text = json_file_text(allocation), *earlier = NULL;
    if (!export->options->force && g_file_get_contents(path, &earlier, NULL, NULL) && !g_str_equal(earlier, text))
        return fail_input(error, "%s holds another allocation; choose another --out, or pass --force to replace it",
                          path);
    if (!file_make_folder(export->out, error) || !file_replace(path, text, strlen(text), error))
        return false;
    say(export, g_strdup_printf("Each head's width is in %s", path));
    return true;
}

static void say_losses(const Export *export, const char *title, const json_t *scaling) {
    g_string_append_printf(export->text, "%-16s", title);
    static const char *const keys[] = {"clipped", "flushed", "predicted_kl"};
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++) {
        double value = json_member_number(scaling, keys[i]);
        g_autofree char *figure = isnan(value) ? g_strdup("-")
                                  : i < 2      ? g_strdup_printf("%.3g%%", 100 * value)
                                               : g_strdup_printf("%.3g", value);
        g_string_append_printf(export->text, " %13s", figure);
    }
    g_string_append_c(export->text, '\n');
}

static void describe_overlay(const Export *export, const json_t *scaling) {
    const ServingEngine *engine = export->engine;
    g_string_append_printf(export->text, "\n%-16s %13s %13s %13s\n", "fp8 values", "clipped", "flushed to 0",
                           "KL of K and V");
    say_losses(export, "scale 1", json_object_get(json_object_get(export->summary, "fp8_scales"), "none"));
    say_losses(export, export->options->head_scales ? "scales by head" : "scales by layer", scaling);
    bool is_fp8 = json_is_true(json_object_get(export->setting, "is_fp8"));
    g_autofree char *quoted = g_shell_quote(export->out);
    g_autofree char *flags = is_fp8 ? g_strdup(json_member_text(export->setting, "flags", ""))
                                    : g_strconcat(engine->type_flags[SIDE_KEYS], engine_usual_type(engine)->name, NULL);
    g_string_append_printf(export->text,
                           "The overlay links to the model's files, and adds these scales. %s:\n    %s %s %s\n%s\n",
                           is_fp8 ? "Serve it with" : "They serve only fp8, which is not the setting above",
                           engine->serve_command, quoted, flags, engine->unscaled_symptom);
}

static bool write_overlay(const Export *export, GError **error) {
    const Options *options = export->options;
    const char *type = json_member_text(export->summary, "model_type", "");
    if (!g_strv_contains(export->engine->scaled_families, type)) {
        say(export, g_strdup_printf("There is no overlay, as %s is not known to read fp8 scales for %s models.",
                                    export->engine->name, type));
        return true;
    }
    const char *name = options->model ? options->model : json_member_text(export->summary, "checkpoint", "");
    if (!options->model && g_path_is_absolute(name) && !g_file_test(name, G_FILE_TEST_EXISTS))
        return fail_input(error, "the model is no longer in %s; say where it is with --model", name);
    g_autofree char *full_name = hub_full_name(name);
    g_auto(HubModel) model = {0};
    if (!hub_fetch_model(&model, full_name, HUB_CONFIG | HUB_WEIGHTS | HUB_SERVING, error))
        return false;
    g_autofree char *config_path = g_build_filename(model.folder, "config.json", NULL);
    g_autofree ModelConfig *config = g_new0(ModelConfig, 1);
    if (!config_read(config, config_path, NULL, error))
        return false;
    if (!g_str_equal(config->family->model_type, type))
        return fail_input(error, "%s is a %s model, but the scales are of a %s model", name, config->family->model_type,
                          type);
    json_t *scaling =
        json_object_get(json_object_get(export->summary, "fp8_scales"), options->head_scales ? "head" : "layer");
    g_autoptr(json_t) record = json_pack("{ss sO*}", "checkpoint", full_name, "fp8_scales", scaling);
    Overlay overlay = {model.folder, config, json_object_get(scaling, "layers"), options->head_scales, record};
    if (!overlay_write(export->out, overlay, options->force, error))
        return false;
    describe_overlay(export, scaling);
    g_autofree char *settings_path = g_build_filename(model.folder, HUB_TOKENIZER_SETTINGS, NULL);
    if (!g_file_test(settings_path, G_FILE_TEST_EXISTS))
        say(export,
            g_strdup("The model's folder has no " HUB_TOKENIZER_SETTINGS ", so give the engine its tokenizer."));
    return true;
}

bool command_export(Options *options, GError **error) {
    g_autoptr(json_t) summary = folder_read_summary(options->folder, error);
    g_autoptr(GString) text = g_string_new(NULL);
    Export export = {.options = options, .summary = summary, .text = text};
    if (!summary || !find_setting(&export, error))
        return false;
    const ServingEngine *engine = export.engine;
    g_autofree char *out =
        options->out ? g_strdup(options->out) : g_strdup_printf("%s/export-%s", options->folder, engine->name);
    export.out = out;
    g_autofree char *verdict = setting_verdict(summary, export.setting);
    g_string_printf(text, "%s: %s\n", json_member_text(export.setting, "setting", ""), verdict);
    say(&export, setting_needs(export.listed, export.setting));
    say(&export, engine_warning(summary, export.listed));
    if ((engine->has_wide_heads && !write_allocation(&export, error)) ||
        (engine->scaled_families && !write_overlay(&export, error)))
        return false;
    const char *flags = json_member_text(export.setting, "flags", "");
    if (options->quiet)
        printf("%s\n", flags);
    else if (engine->has_wide_heads)
        printf("%s", text->str);
    else
        printf(*flags ? "%s\nFlags:\n%s\n" : "%s\nNo flags: the cache stays in 16 bits.%s\n", text->str, flags);
    return true;
}
