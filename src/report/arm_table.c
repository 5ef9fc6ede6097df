#include "report/arm_table.h"

#include <math.h>

#include "report/table.h"

static const Figure figures[] = {
    {"bits", "bits", 6, 2, 1},
    {"mean_kl", "mean KL", 9, 0, 1},
    {"kl_low", "95% from", 9, 0, 1},
    {"kl_high", "to", 9, 0, 1},
    {"predicted_kl", "predicted", 10, 0, 1},
    {"recall_kl", "recall KL", 10, 0, 1},
    {"median_kl", "median", 9, 0, 1},
    {"p99_kl", "p99", 9, 0, 1},
    {"top1", "top-1 %", 8, 1, 100},
    {"ppl", "perplexity", 11, 3, 1},
};

// A trained model stays far below this, even a small one on hard text.
static const double ODD_PERPLEXITY = 200;

enum { ALL_TEXTS = -1 };

// Consecutive arms of one length. If they were measured, the first is `ref`.
typedef struct {
    const json_t *summary, *arms;
    size_t first, end;
} Group;

static Group group_from(const json_t *summary, size_t first) {
    Group group = {summary, json_object_get(summary, "arms"), first, first};
    while (group.end < json_array_size(group.arms) &&
           json_member_count(json_array_get(group.arms, group.end), "length") ==
               json_member_count(json_array_get(group.arms, first), "length"))
        group.end++;
    return group;
}

static json_t *arm_of(Group group, size_t i) {
    return json_array_get(group.arms, i);
}

static const char *name_of(Group group, size_t i) {
    return json_member_text(arm_of(group, i), "arm", "");
}

int window_length_of(const json_t *summary) {
    return json_member_count(json_array_get(json_object_get(summary, "arms"), 0), "length");
}

char *arm_provenance(const json_t *summary, const json_t *arm) {
    int spans = json_member_count(arm, "spans");
    return g_strdup_printf("measured on %d %sspan%s of %d tokens, %d scored in each", spans,
                           json_object_get(summary, "heads") ? "held-out " : "", spans == 1 ? "" : "s",
                           json_member_count(arm, "length"), json_member_count(arm, "scored"));
}

// The arm's own entry for ALL_TEXTS, else that of one text.
static const json_t *figures_in(Group group, size_t i, int text) {
    return text == ALL_TEXTS ? arm_of(group, i) : json_array_get(json_object_get(arm_of(group, i), "texts"), text);
}

static bool group_has(Group group, int text, const char *key) {
    for (size_t i = group.first; i < group.end; i++)
        if (json_object_get(figures_in(group, i, text), key))
            return true;
    return false;
}

static void add_figures(Page *page, Group group, int text) {
    const Figure *end = figures + G_N_ELEMENTS(figures);
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "arm");
    for (const Figure *figure = figures; figure < end; figure++)
        if (group_has(group, text, figure->key))
            table_column(table, COLUMN_NUMBER, figure->width, "%s", figure->title);
    for (size_t i = group.first; i < group.end; i++) {
        table_row(table, g_str_equal(name_of(group, i), "plan"));
        table_cell(table, "%s", name_of(group, i));
        for (const Figure *figure = figures; figure < end; figure++)
            if (group_has(group, text, figure->key))
                table_figure(table, figures_in(group, i, text), figure);
    }
    page_table(page, table);
}

static void add_texts(Page *page, Group group) {
    for (int text = 0; figures_in(group, group.first, text); text++) {
        const json_t *first = figures_in(group, group.first, text);
        int spans = json_member_count(first, "spans");
        page_introduce(page, "%s by itself, in %d span%s of %d tokens.", json_member_text(first, "text", ""), spans,
                       spans == 1 ? "" : "s", json_member_count(arm_of(group, group.first), "length"));
        add_figures(page, group, text);
    }
}

void page_texts(Page *page, const json_t *summary) {
    add_texts(page, group_from(summary, 0));
}

static void add_positions(Page *page, Group group) {
    Table *table = table_new();
    size_t i;
    json_t *bin;
    table_column(table, COLUMN_NAME, 0, "KL at positions");
    json_array_foreach(json_object_get(arm_of(group, group.first), "kl_by_position"), i, bin)
        table_column(table, COLUMN_NUMBER, 13, "%d-%d", json_member_count(bin, "first"),
                     json_member_count(bin, "last"));
    for (size_t row = group.first + 1; row < group.end; row++) {
        table_row(table, false);
        table_cell(table, "%s", name_of(group, row));
        json_array_foreach(json_object_get(arm_of(group, row), "kl_by_position"), i, bin)
            table_number(table, json_member_number(bin, "mean_kl"), 0);
    }
    page_gap(page);
    page_table(page, table);
}

static void add_group(Page *page, Group group) {
    const json_t *first = arm_of(group, group.first);
    g_autofree char *provenance = arm_provenance(group.summary, first);
    if (json_member_count(first, "spans"))
        page_introduce(page, "KL from ref in nats, %s.", provenance);
    else
        page_introduce(page,
                       "KL in nats at %d tokens, predicted and not measured; `evaluate --arms plan:DIR` measures it.",
                       json_member_count(first, "length"));
    add_figures(page, group, ALL_TEXTS);
    if (group.end - group.first > 1 && !page_is_html(page)) // which plots them
        add_positions(page, group);
    add_texts(page, group);
}

// Each arm against the one with the next lower KL.
static void add_differences(Page *page, Group group) {
    const json_t *pairs = json_object_get(group.summary, "kl_differences");
    if (!json_array_size(pairs))
        return;
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "KL, paired on those spans");
    table_column(table, COLUMN_NUMBER, 9, "more by");
    table_column(table, COLUMN_NUMBER, 9, "95%% from");
    table_column(table, COLUMN_NUMBER, 9, "to");
    table_column(table, COLUMN_NAME, 0, "than the next better arm");
    for (size_t row = group.first; row < group.end; row++) {
        json_t *nearest = NULL, *pair;
        size_t i;
        json_array_foreach(pairs, i, pair) {
            if (g_str_equal(json_member_text(pair, "arm", ""), name_of(group, row)) &&
                (!nearest || json_member_number(pair, "kl") < json_member_number(nearest, "kl")))
                nearest = pair;
        }
        if (!nearest)
            continue;
        table_row(table, false);
        table_cell(table, "%s", name_of(group, row));
        table_number(table, json_member_number(nearest, "kl"), 0);
        table_number(table, json_member_number(nearest, "low"), 0);
        table_number(table, json_member_number(nearest, "high"), 0);
        table_cell(table, "%s%s", json_member_text(nearest, "less", ""),
                   json_member_number(nearest, "low") > 0 ? "" : ", within the noise");
    }
    page_gap(page);
    page_table(page, table);
}

static void add_sizes(Page *page, Group group) {
    page_introduce(page, "Bits and bytes are those of one sequence of %d tokens. All sequences share the tables.",
                   json_member_count(group.summary, "served_length"));
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "arm");
    table_column(table, COLUMN_NUMBER, 11, "a sequence");
    table_column(table, COLUMN_NUMBER, 11, "tables");
    table_column(table, COLUMN_NAME, 0, "engines that load it");
    for (size_t i = group.first; i < group.end; i++) {
        table_row(table, false);
        table_cell(table, "%s", name_of(group, i));
        table_size(table, arm_of(group, i), "bytes");
        table_size(table, arm_of(group, i), "fixed_bytes");
        table_cell(table, "%s", json_member_text(arm_of(group, i), "engines", "none"));
    }
    page_table(page, table);
    page_gap(page);
}

void page_unavailable(Page *page, const json_t *summary) {
    size_t i;
    json_t *arm;
    json_array_foreach(json_object_get(summary, "unavailable"), i, arm)
        page_say(page, "%s is not available: %s", json_member_text(arm, "arm", ""),
                 json_member_text(arm, "reason", ""));
}

static void add_notes(Page *page, const json_t *summary) {
    const json_t *arms = json_object_get(summary, "arms"), *chunking = json_object_get(summary, "chunking");
    const char *precision = json_member_text(summary, "precision", "");
    double floor = json_member_number(summary, "floor_kl"),
           perplexity = json_member_number(json_array_get(arms, 0), "ppl");
    if (floor > 0)
        page_say(page, "Rounding floor: %s arithmetic alone has a KL of %.2g from f32, measured on %d tokens.",
                 precision, floor, json_member_count(summary, "floor_length"));
    else if (*precision)
        page_say(page, "Rounding floor: none, as the arithmetic is f32.");
    size_t i;
    json_t *arm;
    json_array_foreach(arms, i, arm) {
        if (floor > 0 && json_member_number(arm, "mean_kl") > 0 &&
            !g_str_equal(json_member_text(arm, "precision", ""), precision))
            page_say(page, "%s at %d tokens is too near that floor, and was measured in f32.",
                     json_member_text(arm, "arm", ""), json_member_count(arm, "length"));
    }
    if (perplexity > ODD_PERPLEXITY)
        page_warn(page, "A perplexity of %.0f with an exact cache is odd: check the tokenizer, its BOS and the text.",
                  perplexity);
    if (chunking)
        page_say(page, "Chunks of %d rows against one shot: mean KL %.2g, and log-probabilities at most %.2g apart.",
                 json_member_count(chunking, "chunk_rows"), json_member_number(chunking, "mean_kl"),
                 json_member_number(chunking, "max_logp_gap"));
}

void page_arms(Page *page, const json_t *summary) {
    for (Group group = group_from(summary, 0); group.first < group.end; group = group_from(summary, group.end))
        add_group(page, group);
    add_differences(page, group_from(summary, 0));
    add_sizes(page, group_from(summary, 0));
    page_unavailable(page, summary);
    add_notes(page, summary);
}

static void add_plan_kl(Page *page, Group group, size_t place) {
    const json_t *plan = arm_of(group, place);
    bool measured = json_object_get(plan, "mean_kl");
    g_autoptr(GString) rivals = g_string_new(NULL);
    for (size_t i = place + 1; i < group.end; i++)
        g_string_append_printf(rivals, "%s %.3g for %s at %.2f bits", rivals->len ? " and" : ", against",
                               json_member_number(arm_of(group, i), "mean_kl"), name_of(group, i),
                               json_member_number(arm_of(group, i), "bits"));
    page_answer(page, "Its %s KL at %d tokens is %.3g%s.", measured ? "measured" : "predicted",
                json_member_count(plan, "length"), json_member_number(plan, measured ? "mean_kl" : "predicted_kl"),
                rivals->str);
}

void page_plan_answer(Page *page, const json_t *summary) {
    Group first = group_from(summary, 0);
    size_t place = g_str_equal(name_of(first, 0), "plan") ? 0 : 1;
    g_autofree char *bytes = member_size(arm_of(first, place), "bytes");
    page_answer(page, "The plan takes %.2f bits a value: %s for a sequence of %d tokens.",
                json_member_number(arm_of(first, place), "bits"), bytes, json_member_count(summary, "served_length"));
    for (Group group = first; group.first < group.end; group = group_from(summary, group.end))
        add_plan_kl(page, group, group.first + place);
}

void page_missed_limit(Page *page, const json_t *summary) {
    if (json_object_get(summary, "missed_limit"))
        page_warn(page, "Failed: %s.", json_member_text(summary, "missed_limit", ""));
}
