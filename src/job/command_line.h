// kvcal-mpi [COMMAND] [JOB.yaml] [flags]
#pragma once

#include "job/options.h"

// Flags override the job file, which overrides the defaults. `arguments` ends with NULL.
bool command_line_read(Options *options, char **arguments, GError **error);

// Names the flags whose earlier values were dropped.
void command_line_say_replaced(const Options *options);
