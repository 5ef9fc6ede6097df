// Takes a growing file back to an earlier state. Its bulk is written once and never changed, so that state is the
// file's size and the few bytes that lie between the bulk.
#pragma once

#include <glib.h>
#include <stdint.h>

typedef struct {
    uint64_t start, end;
} Extent;

// `bulk` is an array of Extent, in rising order.
void rollback_add_bulk(GArray *bulk, Extent extent);

// A floating reference, or NULL and errno.
GVariant *rollback_save(int descriptor, const GArray *bulk);

// Gives the bulk; or NULL if the file is absent, shorter than it was, or cannot be written.
GArray *rollback_restore(const char *path, GVariant *saved);
