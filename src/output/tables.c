#include "output/tables.h"

#include <stdio.h>

#include "output/arm_table.h"
#include "output/head_table.h"
#include "output/settings_table.h"
#include "output/size_table.h"
#include "output/stack_table.h"
#include "output/weight_table.h"

void tables_print(const json_t *summary) {
    int ranks = json_member_count(summary, "ranks");
    printf("%s on %s, %d rank%s, %.1f s\n", json_member_text(summary, "model", ""),
           json_member_text(summary, "device", ""), ranks, ranks == 1 ? "" : "s",
           json_member_number(summary, "seconds"));
    if (json_array_size(json_object_get(summary, "heads")))
        head_table_print(summary);
    if (json_object_get(summary, "stacks"))
        stack_table_print(summary);
    else if (json_object_get(summary, "generations"))
        weight_table_print(summary);
    else if (json_object_get(summary, "projection_only"))
        size_table_print(summary);
    else
        arm_table_print(summary);
    settings_table_print(summary);
}
