#include "report/plot.h"

#include <math.h>

enum {
    TOP = 10,
    RIGHT = 16,
    BOTTOM = 44,
    LEFT = 72,
    ROW_HEIGHT = 26,
    ROW_NAME_MAX = 40,
    LETTER_WIDTH = 8,
    COLOURS = 7
};

// Around the origin. Their number has no factor in common with COLOURS.
static const char *const shapes[] = {"M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
                                     "M-4.5-4.5h9v9h-9z",
                                     "M0-6l5.5 10h-11z",
                                     "M0-6l6 6-6 6-6-6z",
                                     "M0 6l5.5-10h-11z",
                                     "M6 0l-10 5.5v-11z",
                                     "M-6 0l10 5.5v-11z",
                                     "M-5-5h10l-10 10h10z"};

// Its ends are logarithms if the axis is of those, and `from` and `to` are their pixels.
typedef struct {
    Axis axis;
    double low, high, from, to;
} Ruler;

typedef struct {
    char *name;
    Look look;
    guint first, end; // in `points`
} Series;

struct Plot {
    PlotSize size;
    Ruler x, y;
    GArray *series, *points;
    GPtrArray *tips, *rows;
    double level;
    char *level_name;
    bool has_diagonal;
};

static void series_clear(void *series) {
    g_free(((Series *)series)->name);
}

Plot *plot_new(PlotSize size, Axis x, Axis y) {
    Plot *plot = g_new(Plot, 1);
    *plot = (Plot){.size = size,
                   .x = {.axis = x, .low = INFINITY, .high = -INFINITY},
                   .y = {.axis = y, .low = INFINITY, .high = -INFINITY},
                   .series = g_array_new(FALSE, FALSE, sizeof(Series)),
                   .points = g_array_new(FALSE, FALSE, sizeof(Point)),
                   .tips = g_ptr_array_new_with_free_func(g_free),
                   .rows = g_ptr_array_new_with_free_func(g_free)};
    g_array_set_clear_func(plot->series, series_clear);
    return plot;
}

static void plot_free(Plot *plot) {
    g_array_unref(plot->series);
    g_array_unref(plot->points);
    g_ptr_array_unref(plot->tips);
    g_ptr_array_unref(plot->rows);
    g_free(plot->level_name);
    g_free(plot);
}

static double reading(const Ruler *ruler, double value) {
    return ruler->axis.is_log ? log10(value) : value;
}

static bool can_show(const Ruler *ruler, double value) {
    return fabs(reading(ruler, value)) < 1e15;
}

static void include(Ruler *ruler, double value) {
    if (can_show(ruler, value)) {
        ruler->low = fmin(ruler->low, reading(ruler, value));
        ruler->high = fmax(ruler->high, reading(ruler, value));
    }
}

// What lies beyond an end, such as 0 on a logarithmic axis, is put there.
static double pixel(const Ruler *ruler, double value) {
    double place = (reading(ruler, value) - ruler->low) / (ruler->high - ruler->low);
    return ruler->from + fmin(fmax(place, 0), 1) * (ruler->to - ruler->from);
}

// The end of a long name, such as a path, tells most.
void plot_name_row(Plot *plot, const char *name) {
    glong excess = g_utf8_strlen(name, -1) - ROW_NAME_MAX;
    g_ptr_array_add(plot->rows,
                    excess > 0 ? g_strconcat("…", g_utf8_offset_to_pointer(name, excess + 1), NULL) : g_strdup(name));
}

void plot_series(Plot *plot, const char *name, Look look) {
    g_array_append_vals(plot->series, &(Series){g_strdup(name), look, plot->points->len, plot->points->len}, 1);
}

void plot_point(Plot *plot, Point point, const char *tip_format, ...) {
    if (!can_show(&plot->x, point.x) || !can_show(&plot->y, point.y))
        return;
    FORMATTED(tip, tip_format); // NOLINT(clang-analyzer-security.VAList): the macro starts the list
    g_ptr_array_add(plot->tips, g_steal_pointer(&tip));
    g_array_append_val(plot->points, point);
    g_array_index(plot->series, Series, plot->series->len - 1).end++;
    include(&plot->x, point.x);
    include(&plot->y, point.y);
    if (point.low < point.high) {
        include(plot->y.axis.title ? &plot->y : &plot->x, point.low);
        include(plot->y.axis.title ? &plot->y : &plot->x, point.high);
    }
}

void plot_level(Plot *plot, double y, const char *name) {
    if (!can_show(&plot->y, y))
        return;
    plot->level = y;
    plot->level_name = g_strdup(name);
    include(&plot->y, y);
}

void plot_diagonal(Plot *plot) {
    plot->has_diagonal = true;
}

// A logarithmic axis spans a decade at least, so that it has ticks.
static void lay_out(Ruler *ruler, double from, double to) {
    double span = ruler->high - ruler->low, least = ruler->axis.is_log || span < 1e-6 ? 1 : 0;
    double margin = fmax(0.05 * span, (least - span) / 2);
    *ruler = (Ruler){ruler->axis, ruler->low - margin, ruler->high + margin, from, to};
}

static GArray *list_ticks(const Ruler *ruler) {
    enum { TICKS_MAX = 9 };
    static const double steps[] = {1, 2, 5, 10};
    GArray *ticks = g_array_new(FALSE, FALSE, sizeof(double));
    double span = ruler->high - ruler->low;
    if (ruler->axis.is_log) {
        for (int decade = (int)floor(ruler->low); decade <= ruler->high; decade += (int)ceil(span / TICKS_MAX))
            for (int i = 0; i < (3 * span < TICKS_MAX ? 3 : 1); i++) {
                double tick = steps[i] * pow(10, decade);
                if (log10(tick) >= ruler->low && log10(tick) <= ruler->high)
                    g_array_append_val(ticks, tick);
            }
        return ticks;
    }
    double unit = pow(10, floor(log10(span / TICKS_MAX))), step = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(steps) && step * TICKS_MAX < span; i++)
        step = steps[i] * unit;
    for (int i = 0; i <= TICKS_MAX; i++) {
        double tick = (ceil(ruler->low / step) + i) * step;
        if (tick <= ruler->high)
            g_array_append_val(ticks, tick);
    }
    return ticks;
}

static void draw_text(Page *page, const char *class, double x, double y, const char *text) {
    g_autofree char *opening = g_strdup_printf("text class=%s x=%.0f y=%.0f", class, x, y);
    page_element(page, opening, text);
}

static void draw_line(Page *page, const char *class, double x, double y, double to_x, double to_y) {
    page_markup(page, "<path class=%s d=\"M%.1f %.1fL%.1f %.1f\"/>", class, x, y, to_x, to_y);
}

static void draw_axes(Page *page, const Plot *plot) {
    const Ruler *x = &plot->x, *y = &plot->y;
    g_autoptr(GArray) across = list_ticks(x), up = list_ticks(y);
    char number[32];
    for (guint i = 0; i < across->len; i++) {
        double tick = g_array_index(across, double, i);
        g_snprintf(number, sizeof number, "%.7g", tick);
        draw_line(page, "grid", pixel(x, tick), y->from, pixel(x, tick), y->to);
        draw_text(page, "middle", pixel(x, tick), y->from + 17, number);
    }
    for (guint i = 0; i < (y->axis.title ? up->len : plot->rows->len); i++) {
        double tick = y->axis.title ? g_array_index(up, double, i) : i;
        g_snprintf(number, sizeof number, "%.7g", tick);
        draw_line(page, "grid", x->from, pixel(y, tick), x->to, pixel(y, tick));
        draw_text(page, "end", x->from - 7, pixel(y, tick) + 4, y->axis.title ? number : plot->rows->pdata[i]);
    }
    page_markup(page, "<path class=frame d=\"M%.0f %.0fV%.0fH%.0f\"/>", x->from, y->to, y->from, x->to);
    draw_text(page, "middle", (x->from + x->to) / 2, y->from + BOTTOM - 6, x->axis.title);
    page_markup(page, "<g transform=\"rotate(-90)\">");
    draw_text(page, "middle", -(y->from + y->to) / 2, 13, y->axis.title ? y->axis.title : "");
    page_markup(page, "</g>\n");
    if (plot->has_diagonal)
        draw_line(page, "rule", x->from, y->from, x->to, y->to);
    if (plot->level_name) {
        draw_line(page, "rule", x->from, pixel(y, plot->level), x->to, pixel(y, plot->level));
        draw_text(page, "end", x->to, pixel(y, plot->level) - 5, plot->level_name);
    }
}

static void draw_dot(Page *page, int shape, Dot dot, double x, double y, const char *tip) {
    static const char *const classes[] = {"filled", "hollow", "small"};
    page_markup(page, "<path class=%s transform=\"translate(%.1f %.1f)scale(%g)\" d=\"%s\">", classes[dot], x, y,
                dot == DOT_FILLED   ? 1.1
                : dot == DOT_HOLLOW ? 0.75
                                    : 0.45,
                shapes[shape % G_N_ELEMENTS(shapes)]);
    if (*tip)
        page_element(page, "title", tip);
    page_markup(page, "</path>");
}

static const char *line_class(Line line) {
    return line == LINE_SOLID ? "solid" : "dashed";
}

static void draw_series(Page *page, const Plot *plot, Series series) {
    const Point *points = (const Point *)plot->points->data;
    page_markup(page, "<g class=c%d>", series.look.colour % COLOURS);
    if (series.look.line != LINE_NONE && series.end - series.first > 1) {
        page_markup(page, "<path class=%s d=\"M", line_class(series.look.line));
        for (guint i = series.first; i < series.end; i++)
            page_markup(page, " %.1f %.1f", pixel(&plot->x, points[i].x), pixel(&plot->y, points[i].y));
        page_markup(page, "\"/>");
    }
    for (guint i = series.first; i < series.end; i++) {
        Point point = points[i];
        double x = pixel(&plot->x, point.x), y = pixel(&plot->y, point.y);
        if (point.low < point.high && plot->y.axis.title)
            page_markup(page, "<path class=solid d=\"M%.1f %.1fh-4h8h-4V%.1fh-4h8\"/>", x, pixel(&plot->y, point.low),
                        pixel(&plot->y, point.high));
        else if (point.low < point.high)
            page_markup(page, "<path class=solid d=\"M%.1f %.1fv-7v14v-7H%.1fv-7v14\"/>", pixel(&plot->x, point.low), y,
                        pixel(&plot->x, point.high));
        draw_dot(page, series.look.shape, point.dot, x, y, plot->tips->pdata[i]);
    }
    page_markup(page, "</g>\n");
}

static void draw_key(Page *page, const Plot *plot, Series series) {
    if (!series.name || series.first == series.end)
        return;
    page_markup(page, "<span><svg width=30 height=16 class=c%d>", series.look.colour % COLOURS);
    if (series.look.line != LINE_NONE)
        draw_line(page, line_class(series.look.line), 0, 8, 30, 8);
    draw_dot(page, series.look.shape, g_array_index(plot->points, Point, series.first).dot, 15, 8, "");
    page_markup(page, "</svg>");
    page_write(page, series.name);
    page_markup(page, "</span>");
}

static void draw(Page *page, Plot *plot, const char *caption) {
    int width = plot->size == PLOT_WIDE ? 1000 : 490, height = plot->size == PLOT_WIDE ? 400 : 330, left = LEFT;
    if (plot->has_diagonal) {
        plot->x.low = plot->y.low = fmin(plot->x.low, plot->y.low);
        plot->x.high = plot->y.high = fmax(plot->x.high, plot->y.high);
    }
    if (plot->y.axis.title) {
        lay_out(&plot->y, height - BOTTOM, TOP);
    } else {
        height = TOP + ROW_HEIGHT * (int)plot->rows->len + BOTTOM;
        plot->y = (Ruler){.low = plot->rows->len - 0.5, .high = -0.5, .from = height - BOTTOM, .to = TOP};
        for (guint i = 0; i < plot->rows->len; i++)
            left = MAX(left, LETTER_WIDTH * ((int)g_utf8_strlen(plot->rows->pdata[i], -1) + 1));
    }
    lay_out(&plot->x, left, width - RIGHT);
    page_markup(page, "<figure%s>", plot->size == PLOT_HALF ? " class=half" : "");
    page_element(page, "figcaption", caption);
    page_markup(page, "<div class=wide><svg class=plot role=img viewBox=\"0 0 %d %d\">", width, height);
    draw_axes(page, plot);
    for (guint i = 0; i < plot->series->len; i++)
        draw_series(page, plot, g_array_index(plot->series, Series, i));
    page_markup(page, "</svg></div><div class=key>");
    for (guint i = 0; i < plot->series->len; i++)
        draw_key(page, plot, g_array_index(plot->series, Series, i));
    page_markup(page, "</div></figure>\n");
}

void page_plot(Page *page, Plot *plot, const char *caption_format, ...) {
    FORMATTED(caption, caption_format);
    if (plot->points->len)
        draw(page, plot, caption);
    plot_free(plot);
}
