#pragma once

#include "base/json.h"

void arm_table_print(const json_t *summary);
void arm_table_print_unavailable(const json_t *summary);
