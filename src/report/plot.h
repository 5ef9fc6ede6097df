// Points, lines and intervals between two axes, as SVG. A series has a colour and a shape, so that either tells it.
#pragma once

#include "report/page.h"

typedef struct {
    const char *title; // with the unit; it must outlive the plot
    bool is_log;
} Axis;

typedef enum { LINE_NONE, LINE_SOLID, LINE_DASHED } Line;

// Any colour and shape from 0 on will do. Colour 0 is that of the text.
typedef struct {
    int colour, shape;
    Line line;
} Look;

typedef enum { DOT_FILLED, DOT_HOLLOW, DOT_SMALL } Dot;

// The interval is one of y; in a plot of rows, one of x. A point that an axis cannot show is left out.
typedef struct {
    double x, y, low, high;
    Dot dot;
} Point;

typedef enum { PLOT_WIDE, PLOT_HALF } PlotSize;

typedef struct Plot Plot;

Plot *plot_new(PlotSize size, Axis x, Axis y);

// Without a title, y counts the named rows from the top.
void plot_name_row(Plot *plot, const char *name);

// One without a name is not in the key.
void plot_series(Plot *plot, const char *name, Look look);
void plot_point(Plot *plot, Point point, const char *tip_format, ...) G_GNUC_PRINTF(3, 4);

// A line to compare with: at that y, or where x and y are equal.
void plot_level(Plot *plot, double y, const char *name);
void plot_diagonal(Plot *plot);

// Takes over the plot, and draws it unless it is empty.
void page_plot(Page *page, Plot *plot, const char *caption_format, ...) G_GNUC_PRINTF(3, 4);
