// A value for each layer, across the page, and each head or expert, down it.
#pragma once

#include "report/shades.h"

typedef struct {
    GArray *layers;     // of int: each column's number
    GPtrArray *rows;    // their names
    GArray *values;     // of double, [row][column]; NaN where there is none
    guint second_group; // the row that a gap comes before, or 0
    bool shows_values;  // in HTML, where they are short
} HeatMap;

HeatMap heat_map_new(void);
void heat_map_clear(HeatMap *map);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(HeatMap, heat_map_clear)

// All layers come before the first row. Gives the row's values, which are NaN, until the next is added.
void heat_map_add_layer(HeatMap *map, int number);
double *heat_map_add_row(HeatMap *map, const char *format, ...) G_GNUC_PRINTF(2, 3);

Scale heat_map_scale(const HeatMap *map, bool is_log, const char *unit);

void page_heat_map(Page *page, const HeatMap *map, Scale scale);
