// Device memory with one lifetime. After memory runs short it hands out NULL, so a run of requests needs one check.
// An arena that starts out exhausted only counts bytes.
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

typedef struct {
    Device *device;
    GPtrArray *blocks, *host_blocks;
    size_t bytes; // asked for so far
    bool exhausted;
} Arena;

Arena arena_new(Device *device);
void arena_clear(Arena *arena);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Arena, arena_clear)

void *arena_allocate(Arena *arena, size_t bytes);
Matrix arena_matrix(Arena *arena, NumberType type, int64_t rows, int64_t cols);
void *arena_upload(Arena *arena, const void *host, size_t bytes);
Weights arena_pack(Arena *arena, const Matrix *host_parts, int part_count, NumberType type);
Weights arena_pack_groups(Arena *arena, const Matrix *host_parts, int part_count, NumberType type, int groups);

// Zeroed host memory with the same lifetime.
void *arena_on_host(Arena *arena, size_t bytes);

// Fails if any request did. `purpose` completes "out of memory for".
bool arena_check(const Arena *arena, const char *purpose, GError **error);

// Always fails: with that message, or with the device's own failure if it has one.
bool device_out_of_memory(Device *device, const char *purpose, size_t bytes, GError **error);

// `wide` in the type of `buffer`: itself if that is its type, else converted into the buffer.
Matrix device_narrow(Device *device, Matrix buffer, Matrix wide);

// Waits for the device, and fails if one of its ops did.
bool device_finish(Device *device, GError **error);
