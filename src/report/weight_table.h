// What `weights` found.
#pragma once

#include "base/json.h"
#include "report/page.h"

void page_parameters(Page *page, const json_t *summary);

// The recommended format's texts beside the reference's; in HTML, the other formats' too.
void page_side_by_side(Page *page, const json_t *summary);

void page_weight_formats(Page *page, const json_t *summary);
void page_weight_advice(Page *page, const json_t *summary);
