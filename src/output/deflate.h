// Deflate, in pieces that threads and ranks make by themselves.
#pragma once

#include <glib.h>
#include <stdint.h>

#include "base/matrix.h"

// Blocks that refer to nothing before them and end on a byte. Joined, and followed by DEFLATE_END, they are a stream.
typedef struct {
    uint64_t plain_bytes;
    uint32_t crc; // of the plain bytes
    uint32_t bytes;
    uint8_t blocks[];
} Strip;

extern const uint8_t DEFLATE_END[2];

// Both append to `to`.
void deflate_strip(GByteArray *to, const void *plain, size_t bytes);

// A chunk as HDF5's shuffle and deflate filters would leave it. It has `values` in its corner, and zeros beyond.
void deflate_chunk(GByteArray *to, Matrix values, int64_t rows, int64_t cols);
