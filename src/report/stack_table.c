#include "report/stack_table.h"

#include <math.h>

#include "report/heat_map.h"
#include "report/table.h"

typedef struct {
    double mean, lowest, highest;
    size_t place_of_highest, zeros;
} Spread;

static Spread spread_of(const json_t *layer, const char *key) {
    const json_t *numbers = json_object_get(layer, key);
    Spread spread = {.lowest = INFINITY, .highest = -INFINITY};
    for (size_t i = 0; i < json_array_size(numbers); i++) {
        double number = json_number_value(json_array_get(numbers, i));
        spread.mean += number / (double)json_array_size(numbers);
        spread.lowest = fmin(spread.lowest, number);
        spread.place_of_highest = number > spread.highest ? i : spread.place_of_highest;
        spread.highest = fmax(spread.highest, number);
        spread.zeros += number == 0;
    }
    return spread;
}

typedef struct {
    const char *key, *title, *meaning, *unit;
    int decimals;
} Measure;

static const Measure head_figures[] = {{"entropy", "entropy", "The entropy of each head's attention", "nats", 2},
                                       {"mean_distance", "distance", "How far each head looks", "tokens", 1},
                                       {"first_token_mass", "on first", "Its mass on the first token", "probability",
                                        3}},
                     load_figure = {"load", "mean", "The load of each expert", "share of tokens", 3};

char *stack_label(const json_t *stack) {
    const char *name = json_member_text(stack, "name", NULL);
    return name ? g_strdup_printf(" (%s)", name) : g_strdup("");
}

static Table *start_table(const Measure *figures, size_t count) {
    Table *table = table_new();
    table_column(table, COLUMN_NUMBER, 0, "layer");
    for (size_t i = 0; i < count; i++) {
        table_column(table, COLUMN_NUMBER, 9, "%s", figures[i].title);
        table_column(table, COLUMN_NUMBER, 7, "lowest");
        table_column(table, COLUMN_NUMBER, 7, "highest");
    }
    return table;
}

static void add_row(Table *table, const json_t *layer, const Measure *figures, size_t count) {
    table_row(table, false);
    table_cell(table, "%d", json_member_count(layer, "layer"));
    for (size_t i = 0; i < count; i++) {
        Spread spread = spread_of(layer, figures[i].key);
        table_number(table, spread.mean, figures[i].decimals);
        table_number(table, spread.lowest, figures[i].decimals);
        table_number(table, spread.highest, figures[i].decimals);
    }
}

// `heads` is NULL for experts.
static void add_map(Page *page, const json_t *layers, const json_t *heads, Measure figure, const char *label) {
    g_auto(HeatMap) map = heat_map_new();
    size_t column;
    json_t *layer;
    json_array_foreach(layers, column, layer)
        heat_map_add_layer(&map, json_member_count(layer, "layer"));
    for (size_t row = 0; row < json_array_size(json_object_get(json_array_get(layers, 0), figure.key)); row++) {
        double *values = heads ? heat_map_add_row(&map, "head %lld", json_integer_value(json_array_get(heads, row)))
                               : heat_map_add_row(&map, "expert %zu", row);
        json_array_foreach(layers, column, layer)
            values[column] = json_number_value(json_array_get(json_object_get(layer, figure.key), row));
    }
    page_introduce(page, "%s%s.", figure.meaning, label);
    page_heat_map(page, &map, heat_map_scale(&map, false, figure.unit));
}

static void add_attention(Page *page, const json_t *stack, const json_t *layers, const char *label) {
    const json_t *heads = json_object_get(stack, "heads");
    for (size_t i = 0; i < (page_is_html(page) ? G_N_ELEMENTS(head_figures) : 1); i++)
        add_map(page, layers, heads, head_figures[i], label);
    page_fold(page, "By layer", false);
    page_introduce(page,
                   "Attention%s, %zu heads of %d x %d: the mean, lowest and highest head. Entropy is in nats, and "
                   "distance in tokens.",
                   label, json_array_size(heads), json_member_count(stack, "queries"),
                   json_member_count(stack, "keys"));
    Table *table = start_table(head_figures, G_N_ELEMENTS(head_figures));
    for (size_t i = 0; i < json_array_size(layers); i++)
        add_row(table, json_array_get(layers, i), head_figures, G_N_ELEMENTS(head_figures));
    page_table(page, table);
    page_end_fold(page);
}

static void add_routers(Page *page, [[maybe_unused]] const json_t *stack, const json_t *layers, const char *label) {
    add_map(page, layers, NULL, load_figure, label);
    page_fold(page, "By layer", false);
    page_introduce(page, "Expert load%s: the share of tokens that each of %zu experts gets.", label,
                   json_array_size(json_object_get(json_array_get(layers, 0), "load")));
    Table *table = start_table(&load_figure, 1);
    table_column(table, COLUMN_NUMBER, 8, "busiest");
    table_column(table, COLUMN_NUMBER, 7, "unused");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        Spread load = spread_of(json_array_get(layers, i), "load");
        add_row(table, json_array_get(layers, i), &load_figure, 1);
        table_cell(table, "%zu", load.place_of_highest);
        table_cell(table, "%zu", load.zeros);
    }
    page_table(page, table);
    page_end_fold(page);
}

static void add_stacks(Page *page, const json_t *summary, const char *key, const char *title,
                       void (*add)(Page *page, const json_t *stack, const json_t *layers, const char *label)) {
    size_t i;
    json_t *stack;
    json_array_foreach(json_object_get(summary, "stacks"), i, stack) {
        if (!json_object_get(stack, key))
            continue;
        g_autofree char *label = stack_label(stack), *heading = g_strconcat(title, label, NULL);
        page_heading(page, heading);
        add(page, stack, json_object_get(stack, key), label);
    }
}

void page_attention(Page *page, const json_t *summary) {
    add_stacks(page, summary, "attention", "Attention", add_attention);
}

void page_expert_load(Page *page, const json_t *summary) {
    add_stacks(page, summary, "routers", "Experts", add_routers);
}

void page_matrix_files(Page *page, const json_t *summary) {
    json_t *files = json_object_get(summary, "matrix_bytes"), *bytes;
    const char *file;
    page_gap(page);
    json_object_foreach(files, file, bytes) {
        g_autofree char *size = member_size(files, file);
        page_say(page, "%s: %s of matrices", file, size);
    }
}
