// Errors travel up as a GError whose code is the program's exit code and whose message is one line for the user.
#pragma once

#include <glib.h>

enum { EXIT_FAILED = 1, EXIT_BAD_INPUT = 2, EXIT_STOPPED = 75 };

void error_set(GError **error, int exit_code, const char *format, ...) G_GNUC_PRINTF(3, 4);

// Both give false, for `return fail_input(error, ...)`.
#define fail_input(error, ...) (error_set(error, EXIT_BAD_INPUT, __VA_ARGS__), false)
#define fail_run(error, ...) (error_set(error, EXIT_FAILED, __VA_ARGS__), false)
