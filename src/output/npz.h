// Writes what numpy.savez_compressed would, one array after another, from strips that are compressed already.
// libzip cannot: it pulls all members' data when it closes the archive.
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "output/deflate.h"

typedef struct Npz Npz;

// A failure, of this or any later call, is kept for npz_check.
Npz *npz_create(const char *path);

// Goes on from where npz_save was called. NULL if the file does not reach that far.
Npz *npz_resume(const char *path, GVariant *saved);
void npz_free(Npz *npz);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Npz, npz_free)

// `type` is numpy's, as in "<f2". The array's values follow, in row-major order.
void npz_start_array(Npz *npz, const char *key, const char *type, const int64_t *shape, int dimensions);
void npz_add_strip(Npz *npz, const Strip *strip);
void npz_add_values(Npz *npz, const void *values, size_t bytes);

// Between arrays. Waits for the disk, and gives a floating reference.
GVariant *npz_save(Npz *npz);

// Completes the archive, and waits for the disk. Gives the file's size.
int64_t npz_finish(Npz *npz);

bool npz_check(const Npz *npz, GError **error);
