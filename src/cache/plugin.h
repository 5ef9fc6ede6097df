// The formats of a user's shared library, as include/kvcal_plugin.h defines them. A process loads one, and keeps it.
#pragma once

#include "base/error.h"
#include "include/kvcal_plugin.h"

// Runs the file's code. The same content may be loaded again.
bool plugin_load(const char *path, GError **error);

// One without formats until then.
const KvcalPlugin *plugin_loaded(void);

// The SHA-256 of its file, or NULL.
const char *plugin_hash(void);

// Refuses a GPU if one is loaded.
bool plugin_check_device(bool is_gpu, GError **error);
