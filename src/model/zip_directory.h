// Where the members of a zip archive lie, so that they can be read in place. libzip does not tell.
#pragma once

#include "base/error.h"

typedef struct {
    size_t offset, size; // of the stored bytes, inside the archive
    bool is_plain;       // neither compressed nor encrypted
} ZipMember;

bool zip_has_signature(GBytes *archive);

// ZipMember by name. Errors leave it to the caller to name the file.
GHashTable *zip_directory_read(GBytes *archive, GError **error);
