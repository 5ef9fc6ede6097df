// What `size` found.
#pragma once

#include "base/json.h"
#include "report/page.h"

void page_packing(Page *page, const json_t *summary);
void page_measured_sizes(Page *page, const json_t *summary);
void page_projected_sizes(Page *page, const json_t *summary);
