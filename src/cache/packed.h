// One sequence's cache, really stored as an arm says. kernels/math/packed.h has the layout. Each layer has its own
// length. Matrices lie on the device, and keys are given and read back after RoPE.
#pragma once

#include "cache/arm.h"
#include "kernels/arena.h"

enum { PACKED_CAPACITY_MAX = 1 << 26 };

typedef struct PackedCache PackedCache;

// Borrows the device and the arm, of whose configuration it reads only the shapes and the rotary settings. `ref` is
// held in `type`, and attention may round its operands to it. Fails for an arm that is not available or lacks scales.
PackedCache *packed_cache_new(Device *device, const Arm *arm, NumberType type, int64_t capacity, GError **error);
void packed_cache_free(PackedCache *cache);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(PackedCache, packed_cache_free)

// About what such a cache will take of a device, before it is made.
size_t packed_cache_planned_bytes(const Arm *arm, NumberType type, int64_t capacity);

// The same tokens in new buffers, on a device of the same kind. It borrows the tables of the cache that
// packed_cache_new made.
PackedCache *packed_cache_copy(Device *device, const PackedCache *original, GError **error);

// Makes room for so many tokens, and keeps what is there. After a failure the cache is as it was.
bool packed_cache_reserve(PackedCache *cache, int64_t capacity, GError **error);

// Forgets all tokens.
void packed_cache_empty(PackedCache *cache);

int64_t packed_cache_capacity(const PackedCache *cache);
int64_t packed_cache_length(const PackedCache *cache, int layer);

// The first position that a layer's last token can read; above 0 once its window slides.
int64_t packed_cache_first(const PackedCache *cache, int layer);

// Of the cells' buffers: arm_bytes at the capacity, unless `ref` is held in f32.
int64_t packed_cache_bytes(const PackedCache *cache);

// Both are f32 [rows, side_width], and the rows must fit the capacity.
void packed_cache_append(PackedCache *cache, int layer, Matrix keys, Matrix values);

// Fills [rows, side_width] of any type with what the layer's last token reads at the positions from `first` on, which
// must be held.
void packed_cache_read(PackedCache *cache, int layer, Side side, Matrix out, int64_t first);

// The attention of the layer's last token. Both have any type, and are [1, heads * head_size]. With latent attention a
// head's query is for the rotary key and then for the latent, and its result is a mixed latent.
void packed_cache_attend(PackedCache *cache, int layer, Matrix out, Matrix queries);

// The table of model/turn.h for all positions within the capacity.
Matrix packed_cache_rope_table(const PackedCache *cache);
