// What all of a result folder's files have in common.
#pragma once

#include <stdint.h>

#include "base/json.h"

enum { FORMAT_VERSION = 1 };

// Refuses a file that has no format_version, or a newer one.
json_t *stored_json_read(const char *path, GError **error);

// A hash as they hold it.
char *stored_hash_text(uint64_t hash);
