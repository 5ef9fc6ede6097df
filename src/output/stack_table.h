#pragma once

#include "base/json.h"

// What `extract` found, a line a layer.
void stack_table_print(const json_t *summary);
