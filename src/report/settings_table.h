// The serving engines' settings in a summary.
#pragma once

#include "base/json.h"
#include "report/page.h"

// A few rows for each engine; or, of a job with --engine, all of that one's.
void page_settings(Page *page, const json_t *summary);

// Of a job with --engine.
void page_chosen_setting(Page *page, const json_t *summary);

// One sentence each, without a line end; NULL if there is nothing to say.
char *setting_verdict(const json_t *summary, const json_t *setting);
char *setting_needs(const json_t *engine, const json_t *setting);
char *engine_warning(const json_t *summary, const json_t *engine);
