#include "report/weight_table.h"

#include <math.h>

#include "report/arm_table.h"
#include "report/table.h"

enum { NAME_WIDTH = 8 };

static const char *reference_of(const json_t *summary) {
    return json_member_text(json_array_get(json_object_get(summary, "arms"), 0), "arm", "");
}

static const char *recommended_of(const json_t *summary) {
    return json_member_text(json_object_get(summary, "recommendation"), "arm", reference_of(summary));
}

void page_parameters(Page *page, const json_t *summary) {
    g_autoptr(GString) text = g_string_new(NULL);
    if (!isnan(json_member_number(summary, "step")))
        g_string_append_printf(text, ", at step %.0f", json_member_number(summary, "step"));
    if (!isnan(json_member_number(summary, "tokens_seen")))
        g_string_append_printf(text, ", after %.0f tokens", json_member_number(summary, "tokens_seen"));
    page_say(page, "%.0f parameters%s", json_member_number(summary, "parameters"), text->str);
}

static char *prompt_text(const json_t *entry) {
    const char *skill = json_member_text(entry, "skill", NULL);
    return g_strconcat(skill ? skill : "", skill ? ": " : "", json_member_text(entry, "prompt", ""), NULL);
}

static char *output_text(const json_t *entry, const char *arm, bool is_reference) {
    const json_t *output = json_object_get(json_object_get(entry, "outputs"), arm);
    const json_t *passed = json_object_get(output, "passed");
    const char *verdict = !passed                ? ""
                          : json_is_true(passed) ? "[right] "
                                                 : "[wrong] ",
               *text = json_member_text(output, "text", "");
    if (is_reference)
        return g_strconcat(verdict, text, NULL);
    if (json_is_true(json_object_get(output, "same")))
        return g_strconcat(verdict, "(the same)", NULL);
    return g_strdup_printf("%s(differs from token %d on) %s", verdict, json_member_count(output, "shared_tokens") + 1,
                           text);
}

// A terminal is too narrow for columns of prose.
static void add_lines(Page *page, const json_t *entries, const char *const arms[2], int count) {
    size_t i;
    json_t *entry;
    json_array_foreach(entries, i, entry) {
        g_autofree char *prompt = prompt_text(entry);
        page_say(page, "%s", prompt);
        for (int arm = 0; arm < count; arm++) {
            g_autofree char *output = output_text(entry, arms[arm], arm == 0);
            page_say(page, "  %-*s %s", NAME_WIDTH, arms[arm], output);
        }
    }
}

static void add_columns(Page *page, const json_t *entries, const char *const arms[2], int count) {
    Table *table = table_new();
    table_column(table, COLUMN_PROSE, 0, "prompt");
    for (int arm = 0; arm < count; arm++)
        table_column(table, COLUMN_PROSE, 0, "%s", arms[arm]);
    size_t i;
    json_t *entry;
    json_array_foreach(entries, i, entry) {
        g_autofree char *prompt = prompt_text(entry);
        table_row(table, false);
        table_cell(table, "%s", prompt);
        for (int arm = 0; arm < count; arm++) {
            g_autofree char *output = output_text(entry, arms[arm], arm == 0);
            table_cell(table, "%s", output);
        }
    }
    page_table(page, table);
}

static void add_comparison(Page *page, const json_t *summary, const char *other) {
    static const char *const parts[][2] = {
        {"generations", "Continuations with the same random draws; report.html has every format's."},
        {"checks", "English checks."}};
    const char *const arms[2] = {reference_of(summary), other};
    page_fold(page, other, g_str_equal(other, recommended_of(summary)));
    for (size_t i = 0; i < G_N_ELEMENTS(parts); i++) {
        page_introduce(page, "%s", parts[i][1]);
        (page_is_html(page) ? add_columns : add_lines)(page, json_object_get(summary, parts[i][0]), arms,
                                                       g_str_equal(arms[0], other) ? 1 : 2);
    }
    page_end_fold(page);
}

void page_side_by_side(Page *page, const json_t *summary) {
    const json_t *arms = json_object_get(summary, "arms");
    page_heading(page, "Side by side");
    add_comparison(page, summary, recommended_of(summary));
    for (size_t i = 1; i < json_array_size(arms) && page_is_html(page); i++) {
        const char *name = json_member_text(json_array_get(arms, i), "arm", "");
        if (!g_str_equal(name, recommended_of(summary)))
            add_comparison(page, summary, name);
    }
}

void page_weight_formats(Page *page, const json_t *summary) {
    static const Figure figures[] = {{"bytes", "MiB", 9, 1, 0x1p-20}, {"bits", "bits", 6, 2, 1},
                                     {"ppl", "perplexity", 11, 3, 1}, {"cosine", "cosine", 9, 6, 1},
                                     {"mean_kl", "mean KL", 9, 0, 1}, {"kl_low", "95% from", 9, 0, 1},
                                     {"kl_high", "to", 9, 0, 1},      {"top1", "top-1 %", 8, 1, 100}};
    const json_t *arms = json_object_get(summary, "arms");
    size_t i, judged = 0;
    json_t *each;
    json_array_foreach(json_object_get(summary, "checks"), i, each)
        judged += json_object_get(each, "answers") != NULL;
    g_autofree char *provenance = arm_provenance(summary, json_array_get(arms, 0));
    page_introduce(page, "KL from F32 in nats, %s.", provenance);
    Table *table = table_new();
    table_column(table, COLUMN_NAME, NAME_WIDTH, "format");
    for (const Figure *figure = figures; figure < figures + G_N_ELEMENTS(figures); figure++)
        table_column(table, COLUMN_NUMBER, figure->width, "%s", figure->title);
    table_column(table, COLUMN_NUMBER, 10, "same texts");
    table_column(table, COLUMN_NUMBER, 7, "checks");
    json_array_foreach(arms, i, each) {
        table_row(table, g_str_equal(json_member_text(each, "arm", ""), recommended_of(summary)));
        table_cell(table, "%s", json_member_text(each, "arm", ""));
        for (const Figure *figure = figures; figure < figures + G_N_ELEMENTS(figures); figure++)
            table_figure(table, each, figure);
        table_cell(table, "%d/%zu", json_member_count(each, "same_generations"),
                   json_array_size(json_object_get(summary, "generations")));
        table_cell(table, "%d/%zu", json_member_count(each, "checks_passed"), judged);
    }
    page_table(page, table);
}

void page_weight_advice(Page *page, const json_t *summary) {
    const json_t *arms = json_object_get(summary, "arms"), *first = json_array_get(arms, 0);
    size_t i;
    json_t *arm;
    page_gap(page);
    json_array_foreach(arms, i, arm) {
        if (!g_str_equal(json_member_text(arm, "arm", ""), recommended_of(summary)))
            continue;
        page_answer(page, "Recommended: %s, the smallest of llama.cpp's formats here whose KL is within --max-kl %g.",
                    recommended_of(summary), json_member_number(json_object_get(summary, "recommendation"), "max_kl"));
        page_answer(page, "It has %.0f%% of F32's size, and its perplexity differs by %+.2f%%.",
                    100 * json_member_number(arm, "bytes") / json_member_number(first, "bytes"),
                    100 * (json_member_number(arm, "ppl") / json_member_number(first, "ppl") - 1));
        if (json_object_get(arm, "file"))
            page_answer(page, "Its file is %s.", json_member_text(arm, "file", ""));
    }
    if (json_object_get(summary, "no_gguf"))
        page_say(page, "There are no GGUF files: %s.", json_member_text(summary, "no_gguf", ""));
}
