// Arms and what they measured.
#pragma once

#include "base/json.h"
#include "report/page.h"

// A table for each length, then sizes and notes.
void page_arms(Page *page, const json_t *summary);

// A table for each of several texts, which page_arms has too.
void page_texts(Page *page, const json_t *summary);

// The plan's size and KL, beside its rivals'.
void page_plan_answer(Page *page, const json_t *summary);

// Both say nothing unless there is such a case.
void page_missed_limit(Page *page, const json_t *summary);
void page_unavailable(Page *page, const json_t *summary);

// The length of the first arms, and of all predictions.
int window_length_of(const json_t *summary);

// Where a measured arm's KL comes from: "measured on 4 spans of 2048 tokens, 1023 scored in each".
char *arm_provenance(const json_t *summary, const json_t *arm);
