#include "report/head_table.h"

#include "report/arm_table.h"
#include "report/heat_map.h"
#include "report/table.h"

enum { HEADS_A_LINE = 8, BITS_MAX = 16, DEAREST_CELLS = 5 };

typedef struct {
    int layer, column, head; // `column` counts the layers with a cache
    bool is_keys;
    double bits, cost; // its share of the rival's KL in percent, or without prices a squared error
} PlanCell;

// Without prices, a head's keys and values have one width and one error, and only the first is listed.
typedef struct {
    GArray *cells; // in the order of the summary
    int heads;
    const char *rival; // NULL without prices
    bool latent;
} Plan;

static void plan_clear(Plan *plan) {
    g_array_unref(plan->cells);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Plan, plan_clear)

#define FOR_CELLS(plan)                                                                                                \
    for (PlanCell *cell = (PlanCell *)(plan).cells->data;                                                              \
         cell && cell < (PlanCell *)(plan).cells->data + (plan).cells->len; cell++)

static Plan plan_of(const json_t *summary) {
    Plan plan = {g_array_new(FALSE, FALSE, sizeof(PlanCell)), 0, json_member_text(summary, "rival", NULL),
                 json_object_get(summary, "latent_parts")};
    const json_t *entries = json_object_get(summary, "heads");
    PlanCell next = {.layer = -1, .column = -1};
    double total = 0;
    size_t i;
    json_t *entry;
    json_array_foreach(entries, i, entry) {
        next.column += next.layer != json_member_count(entry, "layer");
        next.layer = json_member_count(entry, "layer");
        next.head = (int)MIN((size_t)json_member_count(entry, "head"), i);
        plan.heads = MAX(plan.heads, next.head + 1);
        for (int side = 0; side < (plan.rival || plan.latent ? 2 : 1); side++) {
            const json_t *stored = json_object_get(entry, side ? "v" : "k");
            if (!stored)
                continue;
            next.is_keys = !side;
            next.bits = MIN(json_member_count(stored, "bits"), BITS_MAX);
            total += next.cost =
                plan.rival ? json_member_number(stored, "rival_kl") : json_member_number(entry, "mse_4bit");
            g_array_append_val(plan.cells, next);
        }
    }
    FOR_CELLS(plan)
        cell->cost *= plan.rival && total > 0 ? 100 / total : 1;
    return plan;
}

char *cell_title(const json_t *summary, int layer, int head, bool is_keys) {
    if (!json_object_get(summary, "latent_parts"))
        return g_strdup_printf("layer %d head %d %s", layer, head, is_keys ? "keys" : "values");
    return is_keys ? g_strdup_printf("layer %d rotary key", layer)
                   : g_strdup_printf("layer %d latent part %d", layer, head);
}

static void add_rows(HeatMap *map, Plan plan, bool is_keys, bool of_bits) {
    static const char *const names[][2] = {{"values", "keys"}, {"part", "rotary"}};
    for (int head = 0; head < (plan.latent && is_keys ? 1 : plan.heads); head++) {
        const char *name = plan.rival || plan.latent ? names[plan.latent][is_keys] : "head";
        double *row =
            plan.latent && is_keys ? heat_map_add_row(map, "%s", name) : heat_map_add_row(map, "%s %d", name, head);
        FOR_CELLS(plan)
            if (cell->head == head && cell->is_keys == is_keys)
                row[cell->column] = of_bits ? cell->bits : cell->cost;
    }
}

static HeatMap map_of(Plan plan, bool of_bits) {
    HeatMap map = heat_map_new();
    map.shows_values = of_bits;
    FOR_CELLS(plan)
        while (map.layers->len <= (guint)cell->column)
            heat_map_add_layer(&map, cell->layer);
    add_rows(&map, plan, true, of_bits);
    map.second_group = map.rows->len;
    if (plan.rival || plan.latent)
        add_rows(&map, plan, false, of_bits);
    return map;
}

static void add_grid(Page *page, Plan plan) {
    Table *table = table_new();
    int width = plan.rival ? 8 : 12;
    table_column(table, COLUMN_NUMBER, 0, "layer");
    if (plan.latent)
        table_column(table, COLUMN_NUMBER, width, "rotary");
    for (int head = 0; head < (plan.latent ? plan.heads : MIN(plan.heads, HEADS_A_LINE)); head++)
        table_column(table, COLUMN_NUMBER, width, "%s%d",
                     plan.latent                 ? "part "
                     : plan.heads > HEADS_A_LINE ? "head +"
                                                 : "head ",
                     head);
    int keys_bits = 0;
    FOR_CELLS(plan) {
        if (cell->is_keys && cell->head % HEADS_A_LINE == 0) {
            table_row(table, false);
            table_cell(table, cell->head ? "%+d" : "%d", cell->head ? cell->head : cell->layer);
        }
        if (!plan.rival)
            table_cell(table, "%#.3g %g", cell->cost, cell->bits);
        else if (plan.latent)
            table_cell(table, "%g", cell->bits);
        else if (cell->is_keys)
            keys_bits = (int)cell->bits;
        else
            table_cell(table, "%d/%g", keys_bits, cell->bits);
    }
    page_table(page, table);
    page_gap(page);
}

static void add_widths(Page *page, Plan plan) {
    int counts[BITS_MAX + 1] = {0};
    double sum = 0;
    FOR_CELLS(plan) {
        counts[(int)cell->bits]++;
        sum += cell->bits;
    }
    g_autoptr(GString) list = g_string_new(NULL);
    for (int bits = 0; bits <= BITS_MAX; bits++)
        if (counts[bits])
            g_string_append_printf(list, " %d at %d bit%s,", counts[bits], bits, bits == 1 ? "" : "s");
    page_say(page, "%s by width:%s %.2f on average before scales.", plan.rival || plan.latent ? "Cells" : "Heads",
             list->str, sum / plan.cells->len);
}

static const char *owners(Plan plan) {
    return plan.latent  ? "the rotary key and of each part of the latent"
           : plan.rival ? "each KV head's keys/values"
                        : "each KV head's keys + values";
}

void page_plan(Page *page, const json_t *summary) {
    g_auto(Plan) plan = plan_of(summary);
    if (plan.rival)
        page_introduce(page, "The plan: bits of %s.", owners(plan));
    else
        page_introduce(page, "The plan: 4 bits where the squared error at 4 bits of %s is under %g, else 8.",
                       owners(plan), json_member_number(summary, "threshold"));
    if (page_is_html(page)) {
        g_auto(HeatMap) map = map_of(plan, true);
        Scale scale = heat_map_scale(&map, false, "bits a code");
        scale.is_whole = true;
        page_heat_map(page, &map, scale);
    } else {
        add_grid(page, plan);
    }
    add_widths(page, plan);
}

static int dearer_first(const void *first, const void *second) {
    double a = ((const PlanCell *)first)->cost, b = ((const PlanCell *)second)->cost;
    return (a < b) - (a > b);
}

static void add_dearest(Page *page, const json_t *summary, Plan plan) {
    g_array_sort(plan.cells, dearer_first);
    g_array_set_size(plan.cells, MIN(plan.cells->len, DEAREST_CELLS));
    Table *table = table_new();
    table_column(table, COLUMN_NUMBER, 7, "share");
    table_column(table, COLUMN_NAME, 0, "the cells that it hurts most");
    FOR_CELLS(plan) {
        g_autofree char *title = cell_title(summary, cell->layer, cell->head, cell->is_keys);
        table_row(table, false);
        table_cell(table, "%.1f%%", cell->cost);
        table_cell(table, "%s", title);
    }
    page_gap(page);
    page_table(page, table);
}

void page_sensitivity(Page *page, const json_t *summary) {
    g_auto(Plan) plan = plan_of(summary);
    g_auto(HeatMap) map = map_of(plan, false);
    if (plan.rival)
        page_introduce(page, "Sensitivity: each cell's share of the KL that %s is predicted to cost at %d tokens.",
                       plan.rival, window_length_of(summary));
    else
        page_introduce(page, "Sensitivity: the squared error at 4 bits of %s.", owners(plan));
    page_heat_map(page, &map, heat_map_scale(&map, true, plan.rival ? "% of the KL" : "squared error a value"));
    if (plan.rival)
        add_dearest(page, summary, plan);
}
