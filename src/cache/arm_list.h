// Arms as users write them.
#pragma once

#include "cache/arm.h"

// FORMAT, KFORMAT/VFORMAT, ENGINE:TYPE[/TYPE] or plan:DIR, with optional +sinksN and +recentN.
Arm *arm_parse(const char *name, const ModelConfig *config, GError **error);

// From comma-separated arms. `ref` comes first, whether it is named or not.
GPtrArray *arm_list_parse(const char *text, const ModelConfig *config, GError **error);

// Also takes fitted formats by name, as arms without tables.
GPtrArray *arm_list_parse_for_sizes(const char *text, const ModelConfig *config, GError **error);
