// Plots of arms, in HTML. Each is left out where the results have nothing for it.
#pragma once

#include "output/results.h"
#include "report/page.h"

// A row for each arm.
void page_intervals(Page *page, const json_t *summary);

// With the frontiers of the plan and the engines, if there are any.
void page_kl_against_bits(Page *page, const json_t *summary);

// Predicted against measured: of arms, and after an exact sweep of cells.
void page_predictions(Page *page, const Results *results);

void page_kl_by_position(Page *page, const Results *results);
