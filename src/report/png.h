#pragma once

#include "report/shades.h"

// A pixel is a shade, or this.
enum { PIXEL_CLEAR = SHADES };

// [height][width] as a data URI.
char *png_uri(const uint8_t *pixels, int width, int height);
