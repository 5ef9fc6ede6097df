#pragma once

#include "base/json.h"

// The tables of `size`.
void size_table_print(const json_t *summary);
