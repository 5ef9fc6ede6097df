#include "report/heat_map.h"

#include <math.h>
#include <string.h>

// Up to so many layers get wide cells; and a map of more cells than that has no tips, which would be most of the file.
enum { FEW_LAYERS = 40, CELLS_WITH_TIPS = 4096 };

HeatMap heat_map_new(void) {
    return (HeatMap){.layers = g_array_new(FALSE, FALSE, sizeof(int)),
                     .rows = g_ptr_array_new_with_free_func(g_free),
                     .values = g_array_new(FALSE, FALSE, sizeof(double))};
}

void heat_map_clear(HeatMap *map) {
    g_array_unref(map->layers);
    g_ptr_array_unref(map->rows);
    g_array_unref(map->values);
}

void heat_map_add_layer(HeatMap *map, int number) {
    g_array_append_val(map->layers, number);
}

double *heat_map_add_row(HeatMap *map, const char *format, ...) {
    FORMATTED(name, format);
    g_ptr_array_add(map->rows, g_steal_pointer(&name));
    for (guint i = 0; i < map->layers->len; i++)
        g_array_append_vals(map->values, &(double){NAN}, 1);
    return map->layers->len ? &g_array_index(map->values, double, map->values->len - map->layers->len) : NULL;
}

Scale heat_map_scale(const HeatMap *map, bool is_log, const char *unit) {
    return scale_of((const double *)map->values->data, map->values->len, is_log, unit);
}

static double value_at(const HeatMap *map, guint row, guint column) {
    return g_array_index(map->values, double, row * map->layers->len + column);
}

static int layer_at(const HeatMap *map, guint column) {
    return g_array_index(map->layers, int, column);
}

static void add_text_map(Page *page, const HeatMap *map, Scale scale) {
    enum { LABEL_STEP = 5 };
    int width = map->layers->len <= FEW_LAYERS ? 2 : 1, margin = (int)strlen("layer");
    for (guint row = 0; row < map->rows->len; row++)
        margin = MAX(margin, (int)strlen(map->rows->pdata[row]));
    g_string_append_printf(page->text, "%-*s ", margin, "layer");
    for (guint column = 0; column < map->layers->len; column += LABEL_STEP)
        g_string_append_printf(page->text, "%-*d", column + LABEL_STEP < map->layers->len ? LABEL_STEP * width : 0,
                               layer_at(map, column));
    for (guint row = 0; row < map->rows->len; row++) {
        g_string_append_printf(page->text, "\n%-*s ", margin, (const char *)map->rows->pdata[row]);
        for (guint column = 0; column < map->layers->len; column++)
            if (isnan(value_at(map, row, column)))
                g_string_append_printf(page->text, "%*s", width, "");
            else
                page_shade(page, scale_shade(scale, value_at(map, row, column)), width);
    }
    g_string_append_c(page->text, '\n');
}

static void add_html_cell(Page *page, const HeatMap *map, Scale scale, guint row, guint column) {
    double value = value_at(map, row, column);
    page_markup(page, "<td");
    if (!isnan(value))
        page_markup(page, " class=s%d", scale_shade(scale, value));
    if (!isnan(value) && map->values->len <= CELLS_WITH_TIPS)
        page_markup(page, " title=\"layer %d: %.3g\"", layer_at(map, column), value);
    page_markup(page, ">");
    if (!isnan(value) && map->shows_values)
        page_markup(page, "%g", value);
}

static void add_html_map(Page *page, const HeatMap *map, Scale scale) {
    guint layers = map->layers->len, step = layers <= FEW_LAYERS ? 1 : 5;
    page_markup(page, "<div class=wide><table class=\"heat%s\" style=\"--layers:%u\"><col><col span=%u><tr><th>layer",
                step > 1 ? " dense" : "", layers, layers);
    for (guint column = 0; column < layers; column += step)
        page_markup(page, "<th colspan=%u>%d", MIN(step, layers - column), layer_at(map, column));
    for (guint row = 0; row < map->rows->len; row++) {
        page_markup(page, "\n<tr%s>", row && row == map->second_group ? " class=apart" : "");
        page_element(page, "th", map->rows->pdata[row]);
        for (guint column = 0; column < layers; column++)
            add_html_cell(page, map, scale, row, column);
    }
    page_markup(page, "</table></div>\n");
}

void page_heat_map(Page *page, const HeatMap *map, Scale scale) {
    (page_is_html(page) ? add_html_map : add_text_map)(page, map, scale);
    page_legend(page, scale);
}
