#include "report/shades.h"

#include <math.h>

// Nine steps of viridis, by Stefan van der Walt and Nathaniel Smith (CC0).
const uint8_t shade_colours[SHADES][3] = {{68, 1, 84},    {71, 45, 123}, {59, 82, 139},  {44, 114, 142}, {33, 145, 140},
                                          {40, 174, 128}, {94, 201, 98}, {173, 220, 48}, {253, 231, 37}};

Scale scale_of(const double *values, size_t count, bool is_log, const char *unit) {
    Scale scale = {INFINITY, -INFINITY, is_log, unit, false};
    double logs = 0, counted = 0;
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i]) && (!is_log || values[i] > 0)) {
            scale.low = fmin(scale.low, values[i]);
            scale.high = fmax(scale.high, values[i]);
            logs += is_log ? log(values[i]) : 0;
            counted++;
        }
    if (scale.low > scale.high)
        return (Scale){.unit = unit};
    scale.low = is_log ? fmax(scale.low, fmin(ldexp(scale.high, 1 - SHADES), exp(logs / counted) / 4)) : scale.low;
    return scale;
}

int scale_shade(Scale scale, double value) {
    double place = scale.is_log ? log(value / scale.low) / log(scale.high / scale.low)
                                : (value - scale.low) / (scale.high - scale.low);
    return (int)lround(fmin(fmax(place, 0), 1) * (SHADES - 1));
}

void page_shade(Page *page, int shade, int width) {
    static const char plain[SHADES + 1] = ".:-=+*#%@";
    static const int nearest_of_256[SHADES] = {53, 54, 60, 24, 30, 36, 77, 148, 226};
    if (page->medium == PAGE_COLOURED)
        g_string_append_printf(page->text, "\033[48;5;%dm%*s\033[0m", nearest_of_256[shade], width, "");
    for (int i = 0; i < width && page->medium == PAGE_PLAIN; i++)
        g_string_append_c(page->text, plain[shade]);
}

void page_legend(Page *page, Scale scale) {
    page_markup(page, "<p class=legend>");
    int steps = !(scale.high > scale.low) ? 0 : scale.is_whole ? (int)(scale.high - scale.low) : SHADES - 1;
    for (int step = 0; step <= steps; step += page_is_html(page) ? 1 : 2) {
        double place = (double)step / MAX(steps, 1);
        double value = scale.is_log ? scale.low * pow(scale.high / scale.low, place)
                                    : scale.low + (scale.high - scale.low) * place;
        g_autofree char *label = g_strdup_printf("%s%.*g", scale.is_log && step == 0 ? "to " : "",
                                                 value < 1     ? 2
                                                 : value < 999 ? 3
                                                               : 6,
                                                 value);
        if (page_is_html(page)) {
            page_markup(page, "<span class=s%d>%s</span>", scale_shade(scale, value), label);
        } else {
            page_shade(page, scale_shade(scale, value), 2);
            g_string_append_printf(page->text, " %s  ", label);
        }
    }
    page_markup(page, " ");
    page_write(page, scale.unit);
    page_markup(page, "</p>");
    g_string_append_c(page->text, '\n');
}
