// Reads an npz file's arrays in pieces. It takes numbers only, so nothing is ever unpickled.
#pragma once

#include <stdint.h>
#include <zip.h>

#include "base/error.h"

enum { NPZ_DIMENSIONS_MAX = 4 };

typedef struct {
    char *path;
    zip_t *archive;
    int64_t array_count;
    double file_bytes, plain_bytes;
    // The array that is open.
    zip_file_t *member;
    char *key;
    bool is_real;
    int value_bytes, dimensions;
    int64_t shape[NPZ_DIMENSIONS_MAX], count;
} NpzReader;

bool npz_reader_open(NpzReader *reader, const char *path, GError **error);
void npz_reader_clear(NpzReader *reader);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(NpzReader, npz_reader_clear)

// Once. A NULL key is the first array.
bool npz_reader_start(NpzReader *reader, const char *key, GError **error);

// The next `count` values.
bool npz_reader_take(NpzReader *reader, double *values, int64_t count, GError **error);

// After the last value: checks the array's checksum.
bool npz_reader_end(NpzReader *reader, GError **error);
