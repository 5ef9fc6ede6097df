#include "output/settings_table.h"

#include <math.h>
#include <stdio.h>

#include "output/engine_results.h"

enum { NAMED_CELLS = 3 };

static bool is(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static bool is_certain(const json_t *setting) {
    return is(setting, "measured") || json_member_number(setting, "kl") == 0;
}

char *setting_verdict(const json_t *summary, const json_t *setting) {
    GString *text = g_string_new(NULL);
    g_string_printf(text, "%.2f bits a value, with a %s KL of %.3g at %d tokens", json_member_number(setting, "bits"),
                    is(setting, "measured") ? "measured" : "predicted", json_member_number(setting, "kl"),
                    json_member_count(setting, "length"));
    if (json_object_get(setting, "recall_kl"))
        g_string_append_printf(text, " and %.3g on recall text", json_member_number(setting, "recall_kl"));
    g_string_append_printf(text, ": %s, as its bound of %.3g is %s --safe-kl %g.",
                           !is(setting, "safe")  ? "NOT SAFE"
                           : is_certain(setting) ? "safe"
                                                 : "likely safe",
                           json_member_number(setting, "kl_high"), is(setting, "safe") ? "within" : "over",
                           json_member_number(summary, "safe_kl"));
    return g_string_free(text, FALSE);
}

char *setting_needs(const json_t *engine, const json_t *setting) {
    const char *name = json_member_text(engine, "engine", ""), *build = json_member_text(setting, "build", NULL),
               *note = json_member_text(setting, "note", NULL);
    if (build)
        return g_strdup_printf("On CUDA it needs a build with %s, or attention is many times slower.", build);
    if (is(setting, "needs_scales"))
        return g_strdup_printf("It needs the scales that `export DIR --engine %s` writes.", name);
    return note ? g_strdup_printf("It %s.", note) : NULL;
}

static void append_cell(GString *text, const json_t *summary, const json_t *cell) {
    bool keys = g_str_equal(json_member_text(cell, "side", ""), "k");
    g_string_append_printf(text, "layer %d ", json_member_count(cell, "layer"));
    if (!json_object_get(summary, "latent_parts"))
        g_string_append_printf(text, "head %d %s", json_member_count(cell, "head"), keys ? "keys" : "values");
    else if (keys)
        g_string_append(text, "rotary key");
    else
        g_string_append_printf(text, "latent part %d", json_member_count(cell, "head"));
    g_string_append_printf(text, " (%.0f%%)", 100 * json_member_number(cell, "share"));
}

char *engine_warning(const json_t *summary, const json_t *engine) {
    const char *name = json_member_text(engine, "engine", ""), *obstacle = json_member_text(engine, "obstacle", NULL);
    const json_t *cells = json_object_get(engine, "blamed_cells");
    if (obstacle)
        return g_strdup_printf("%s has no quantized cache for this model: %s.", name, obstacle);
    if (!json_array_size(cells))
        return NULL;
    GString *text = g_string_new(NULL);
    const char *how = is(summary_marked(engine, "usual"), "measured") ? "" : "predicted to be ";
    if (is(engine, "any_safe"))
        g_string_printf(text, "%s's usual 8-bit cache is not %ssafe. Costliest: ", name, how);
    else
        g_string_printf(
            text, "Nothing that %s offers is %ssafe: do not quantize its cache. Costliest at 8 bits: ", name, how);
    for (size_t i = 0; i < MIN(json_array_size(cells), NAMED_CELLS); i++)
        append_cell(g_string_append(text, i ? ", " : ""), summary, json_array_get(cells, i));
    return g_string_free(g_string_append_c(text, '.'), FALSE);
}

// Takes over the note, and gives its number.
static guint number_note(GPtrArray *notes, char *note) {
    guint place;
    if (g_ptr_array_find_with_equal_func(notes, note, g_str_equal, &place)) {
        g_free(note);
        return place + 1;
    }
    g_ptr_array_add(notes, note);
    return notes->len;
}

static const char *flags_of(const json_t *setting) {
    const char *flags = json_member_text(setting, "flags", "");
    return *flags                                     ? flags
           : json_member_number(setting, "bits") < 16 ? json_member_text(setting, "setting", "")
                                                      : "(none)";
}

static void print_rows(const json_t *engine, bool all, GPtrArray *notes) {
    const char *name = json_member_text(engine, "engine", "");
    size_t i;
    json_t *setting;
    json_array_foreach(json_object_get(engine, "settings"), i, setting) {
        if (!is(setting, "brief") && !all)
            continue;
        char *needs = setting_needs(engine, setting);
        g_autofree char *mark = needs ? g_strdup_printf("[%u]", number_note(notes, needs)) : g_strdup("");
        printf("%-12s %c %5.2f %8.3g %9.3g %-9s  %-6s %-3s %s\n", name, is(setting, "recommended") ? '>' : ' ',
               json_member_number(setting, "bits"), ldexp(json_member_number(setting, "bytes"), -30),
               json_member_number(setting, "kl"), is(setting, "measured") ? "measured" : "predicted",
               !is(setting, "safe")  ? "no"
               : is_certain(setting) ? "yes"
                                     : "likely",
               mark, flags_of(setting));
        name = "";
    }
}

static void print_answer(const json_t *summary, const json_t *engine) {
    const json_t *setting = summary_marked(engine, "recommended");
    g_autofree char *verdict = setting_verdict(summary, setting);
    printf("\nFor %s: %s\n%s\n", json_member_text(engine, "engine", ""), flags_of(setting), verdict);
}

void settings_table_print(const json_t *summary) {
    const json_t *engines = json_object_get(summary, "engines");
    if (!engines) {
        if (json_object_get(summary, "heads"))
            printf("\nThe serving engines' settings are priced only by --sensitivity gradient or exact.\n");
        return;
    }
    const json_t *chosen = summary_engine(summary, json_member_text(summary, "engine", ""));
    printf("\nServing engines, for one sequence of %d tokens. Safe: the KL's upper bound is within --safe-kl %g.\n\n",
           json_member_count(summary, "served_length"), json_member_number(summary, "safe_kl"));
    printf("%-14s %5s %8s %9s %-9s  %-10s %s\n", "engine", "bits", "GiB", "KL", "", "safe", "flags");
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GString) warnings = g_string_new(NULL);
    size_t i;
    json_t *engine;
    json_array_foreach(engines, i, engine) {
        if (chosen && engine != chosen)
            continue;
        print_rows(engine, chosen, notes);
        g_autofree char *warning = engine_warning(summary, engine);
        if (warning)
            g_string_append_printf(warnings, "%s\n", warning);
    }
    printf("\n");
    for (guint note = 0; note < notes->len; note++)
        printf("[%u] %s\n", note + 1, (const char *)notes->pdata[note]);
    printf("%s", warnings->str);
    if (!chosen)
        printf("> is the smallest safe setting of a stock build; `calibrate --engine NAME` measures it.\n");
    const json_t *free_plan = json_object_get(summary, "free_plan");
    if (free_plan)
        printf("Without the engine's limits, a plan of %.2f bits has a predicted KL of %.3g.\n",
               json_member_number(free_plan, "bits"), json_member_number(free_plan, "predicted_kl"));
    printf("No engine loads a fitted plan: those run only through libkvcal. The engines' own kernels may add error.\n");
    if (chosen)
        print_answer(summary, chosen);
}
