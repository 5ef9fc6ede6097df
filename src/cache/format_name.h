// Formats by the names that users write. kernels/math/format.h defines what they do.
#pragma once

#include "base/error.h"
#include "kernels/math/format.h"

bool format_parse(Format *format, const char *name, GError **error);
char *format_name(Format format);

// Refuses a format that needs scales.
bool format_parse_for_plan(Format *format, const char *name, GError **error);

// A plan's choices: an array of Format, without repeats, from comma-separated names and the families fit, fit_post and
// mm.
GArray *format_list_parse(const char *text, GError **error);

// The format's place in the list, to which it is added if need be.
int format_list_add(GArray *formats, Format format);

bool format_equal(Format a, Format b);

// Why heads of this size cannot have the format, or NULL if they can.
char *format_obstacle(Format format, int head_size, bool keys);

// Refuses keys in a format that would read a later token's range with this recent window.
bool format_check_recent(Format format, int recent, GError **error);
