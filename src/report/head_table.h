// A plan and its sweep, layer by head; or by cell, for latent attention.
#pragma once

#include "base/json.h"
#include "report/page.h"

// Each cell's bits.
void page_plan(Page *page, const json_t *summary);

// What 4 bits cost each cell.
void page_sensitivity(Page *page, const json_t *summary);

char *cell_title(const json_t *summary, int layer, int head, bool is_keys);
