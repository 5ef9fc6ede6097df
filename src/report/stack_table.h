// What `extract` found, layer by layer.
#pragma once

#include "base/json.h"
#include "report/page.h"

void page_attention(Page *page, const json_t *summary);
void page_expert_load(Page *page, const json_t *summary);
void page_matrix_files(Page *page, const json_t *summary);

// To follow a noun: empty for the only stack, else " (encoder)" or the like.
char *stack_label(const json_t *stack);
