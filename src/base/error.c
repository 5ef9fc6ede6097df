#include "base/error.h"

#include <string.h>

void error_set(GError **error, int exit_code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *message = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    enum { KEPT_AT_EACH_END = 4096 };
    size_t size = strlen(message);
    if (size > 2 * KEPT_AT_EACH_END + strlen("...")) {
        char *gap = g_utf8_find_prev_char(message, message + KEPT_AT_EACH_END);
        const char *rest = g_utf8_find_next_char(message + size - KEPT_AT_EACH_END, NULL);
        memmove(stpcpy(gap ? gap : message, "..."), rest, strlen(rest) + 1);
    }
    // Messages quote names from users' files, which must not break the line or steer the terminal.
    for (char *c = message; *c; c++)
        if (g_ascii_iscntrl(*c))
            *c = ' ';
    g_set_error_literal(error, g_quark_from_static_string("kvcal"), exit_code, message);
}
