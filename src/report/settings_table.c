#include "report/settings_table.h"

#include <math.h>

#include "output/engine_results.h"
#include "report/arm_table.h"
#include "report/head_table.h"
#include "report/table.h"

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
    g_autofree char *title = cell_title(summary, json_member_count(cell, "layer"), json_member_count(cell, "head"),
                                        g_str_equal(json_member_text(cell, "side", ""), "k"));
    g_string_append_printf(text, "%s (%.0f%%)", title, 100 * json_member_number(cell, "share"));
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

static void add_rows(Table *table, const json_t *engine, bool all, GPtrArray *notes) {
    const char *name = json_member_text(engine, "engine", "");
    size_t i;
    json_t *setting;
    json_array_foreach(json_object_get(engine, "settings"), i, setting) {
        if (!is(setting, "brief") && !all)
            continue;
        char *needs = setting_needs(engine, setting);
        g_autofree char *mark = needs ? g_strdup_printf(" [%u]", number_note(notes, needs)) : g_strdup("");
        table_row(table, is(setting, "recommended"));
        table_cell(table, "%s", name);
        table_cell(table, "%s%.2f", is(setting, "recommended") ? "> " : "", json_member_number(setting, "bits"));
        table_number(table, ldexp(json_member_number(setting, "bytes"), -30), 0);
        table_number(table, json_member_number(setting, "kl"), 0);
        table_cell(table, "%s, %d", is(setting, "measured") ? "measured" : "predicted",
                   json_member_count(setting, "length"));
        table_cell(table, "%s%s", !is(setting, "safe") ? "no" : is_certain(setting) ? "yes" : "likely", mark);
        table_cell(table, "%s", flags_of(setting));
        name = "";
    }
}

// `chosen` is the only engine to list, or NULL.
static void add_table(Page *page, const json_t *summary, const json_t *chosen, bool all) {
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "engine");
    table_column(table, COLUMN_NUMBER, 7, "bits");
    table_column(table, COLUMN_NUMBER, 8, "GiB");
    table_column(table, COLUMN_NUMBER, 9, "KL");
    table_column(table, COLUMN_NAME, 0, "how, at tokens");
    table_column(table, COLUMN_NAME, 0, "safe");
    table_column(table, COLUMN_FLAGS, 0, "flags");
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    size_t i;
    json_t *engine;
    json_array_foreach(json_object_get(summary, "engines"), i, engine) {
        if (!chosen || engine == chosen)
            add_rows(table, engine, all, notes);
    }
    page_table(page, table);
    page_gap(page);
    for (guint note = 0; note < notes->len; note++)
        page_say(page, "[%u] %s", note + 1, (const char *)notes->pdata[note]);
}

static const json_t *chosen_engine(const json_t *summary) {
    return summary_engine(summary, json_member_text(summary, "engine", ""));
}

void page_chosen_setting(Page *page, const json_t *summary) {
    const json_t *engine = chosen_engine(summary), *setting = summary_marked(engine, "recommended");
    g_autofree char *verdict = setting_verdict(summary, setting);
    page_answer(page, "For %s: %s", json_member_text(engine, "engine", ""), flags_of(setting));
    (is(setting, "safe") ? page_answer : page_warn)(page, "%s", verdict);
}

void page_settings(Page *page, const json_t *summary) {
    const json_t *engines = json_object_get(summary, "engines"), *chosen = chosen_engine(summary);
    if (!engines) {
        page_introduce(page, "The serving engines' settings are priced only by --sensitivity gradient or exact.");
        return;
    }
    page_introduce(page,
                   "Serving engines, for one sequence of %d tokens. Safe: the KL's upper bound is within --safe-kl %g.",
                   json_member_count(summary, "served_length"), json_member_number(summary, "safe_kl"));
    add_table(page, summary, chosen, chosen);
    size_t i;
    json_t *engine;
    json_array_foreach(engines, i, engine) {
        g_autofree char *warning = !chosen || engine == chosen ? engine_warning(summary, engine) : NULL;
        if (warning)
            page_warn(page, "%s", warning);
    }
    if (!chosen)
        page_say(page, "> is the smallest safe setting of a stock build; `calibrate --engine NAME` measures it.");
    const json_t *free_plan = json_object_get(summary, "free_plan");
    if (free_plan)
        page_say(page, "For comparison, a plan of %.2f bits from --formats has a predicted KL of %.3g at %d tokens.",
                 json_member_number(free_plan, "bits"), json_member_number(free_plan, "predicted_kl"),
                 window_length_of(summary));
    page_say(page,
             "No engine loads a fitted plan: those run only through libkvcal. The engines' own kernels may add error.");
    if (page_is_html(page)) {
        page_fold(page, "Every engine's whole frontier", false);
        add_table(page, summary, NULL, true);
        page_end_fold(page);
    }
}
