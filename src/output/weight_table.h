#pragma once

#include "base/json.h"

void weight_table_print(const json_t *summary);
