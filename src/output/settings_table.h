// The serving engines' settings in a summary, for a terminal.
#pragma once

#include "base/json.h"

// A few rows for each engine; or, of a job with --engine, all of that one's. Nothing if the summary has no plan.
void settings_table_print(const json_t *summary);

// One sentence each, without a line end; NULL if there is nothing to say.
char *setting_verdict(const json_t *summary, const json_t *setting);
char *setting_needs(const json_t *engine, const json_t *setting);
char *engine_warning(const json_t *summary, const json_t *engine);
