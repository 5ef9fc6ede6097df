// Arms as users write them.
#pragma once

#include "cache/arm.h"

// From comma-separated arms: FORMAT, KFORMAT/VFORMAT, ENGINE:TYPE[/TYPE] or plan:DIR, each with optional +sinksN and
// +recentN. `ref` comes first, whether it is named or not.
GPtrArray *arm_list_parse(const char *text, const ModelConfig *config, GError **error);
