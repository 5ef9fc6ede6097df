// Values as shades, which grow lighter in steps that colour-blind readers can tell apart too.
#pragma once

#include <stdint.h>

#include "report/page.h"

enum { SHADES = 9, LIGHT_SHADES_FROM = 4 };

extern const uint8_t shade_colours[SHADES][3];

// `low` gets the first shade and `high` the last; each value gets the nearest.
typedef struct {
    double low, high;
    bool is_log;
    const char *unit;
    bool is_whole; // its values are integers, and the legend has each
} Scale;

// From the least to the greatest of those values that are not NaN. A logarithmic one spends no shades on a few that are
// far below both the greatest and the usual.
Scale scale_of(const double *values, size_t count, bool is_log, const char *unit);

int scale_shade(Scale scale, double value);

// A terminal's cell of that many characters.
void page_shade(Page *page, int shade, int width);

void page_legend(Page *page, Scale scale);
