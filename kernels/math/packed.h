// The layout of a packed cache. A cell's buffer has three strips of records: the sinks, the recent window, and the
// coded tokens between them. A strip is a ring of slots, in blocks of which only the last can be short. Before the
// coded strip, keys that span tokens have a ring of their groups' ranges, one header for each channel.
//
// A token gets its code when it leaves the recent window, from what that holds of it.
#pragma once

#include "kernels/math/record.h"

typedef struct {
    int size; // of a head
    int sinks, recent;
    int window; // or 0
    int64_t capacity;
} PackedShape;

typedef struct {
    uint8_t *bytes; // packed_cell_bytes, aligned to 4; zeros at first
    // `spared` is format_spared, or a 16-bit cast that `format` is too. FORMAT_EXACT has 32 bits.
    Format format, spared;
    bool keys;
    const float *scales;           // format_scale_count
    const float *centre, *inverse; // [size] and [size, size], of a fitted format
} PackedCell;

typedef struct {
    PackedShape shape;
    const PackedCell *cells; // on the device: those of keys, then those of values
    int key_cells, value_cells;
    bool latent; // the cells of values are further parts of the one key too
    int64_t length;
} PackedLayer;

// Appending takes them in this order, since the codes are made from what the recent window then drops.
typedef enum { STRIP_SINKS, STRIP_CODED, STRIP_RECENT, STRIP_COUNT } StripKind;

// Positions.
typedef struct {
    int64_t first, end;
} PositionSpan;

SHARED_INLINE int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

SHARED_INLINE int64_t greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

// The position that first takes slot 0.
SHARED_INLINE int64_t strip_origin(PackedShape shape, StripKind kind) {
    return kind == STRIP_SINKS ? 0 : shape.sinks;
}

SHARED_INLINE int64_t packed_first_held(PackedShape shape, int64_t length) {
    return shape.window ? greater(length - shape.window, 0) : 0;
}

// What the last of `length` tokens reads from a strip.
SHARED_INLINE PositionSpan strip_span(PackedShape shape, StripKind kind, int64_t length) {
    int64_t sinks = lesser(shape.sinks, length), coded_end = greater(length - shape.recent, sinks);
    int64_t first = kind == STRIP_SINKS ? 0 : kind == STRIP_CODED ? sinks : coded_end;
    int64_t end = kind == STRIP_SINKS ? sinks : kind == STRIP_CODED ? coded_end : length;
    PositionSpan span = {lesser(greater(first, packed_first_held(shape, length)), end), end};
    return span;
}

// Sinks keep their room after a window has slid past them.
SHARED_INLINE int64_t strip_slots(PackedShape shape, StripKind kind) {
    PositionSpan span = strip_span(shape, kind, shape.capacity);
    return span.end - (kind == STRIP_SINKS ? 0 : span.first);
}

// Those that `length` tokens have filled, from the first on.
SHARED_INLINE int64_t strip_used_slots(PackedShape shape, StripKind kind, int64_t length) {
    return lesser(strip_slots(shape, kind),
                  greater(strip_span(shape, kind, length).end - strip_origin(shape, kind), 0));
}

// The most groups of tokens that the coded strip ever has at once.
SHARED_INLINE int64_t range_slots(PackedShape shape, const PackedCell *cell) {
    int64_t slots = strip_slots(shape, STRIP_CODED);
    if (!slots || !format_spans_tokens(cell->format, cell->keys))
        return 0;
    return lesser(token_group_count(TOKEN_GROUP - 1, slots),
                  token_group_count(shape.sinks, shape.capacity - shape.recent - shape.sinks));
}

SHARED_INLINE int64_t spared_bytes(PackedShape shape, const PackedCell *cell, StripKind kind) {
    return strip_slots(shape, kind) * shape.size * cell->spared.bits / 8;
}

SHARED_INLINE int64_t ranges_offset(PackedShape shape, const PackedCell *cell) {
    return spared_bytes(shape, cell, STRIP_RECENT) + spared_bytes(shape, cell, STRIP_SINKS);
}

SHARED_INLINE int64_t coded_offset(PackedShape shape, const PackedCell *cell) {
    return ranges_offset(shape, cell) + range_slots(shape, cell) * shape.size * (int64_t)sizeof(uint32_t);
}

SHARED_INLINE int64_t packed_cell_bytes(PackedShape shape, const PackedCell *cell) {
    return coded_offset(shape, cell) +
           divide_up(strip_slots(shape, STRIP_CODED) * record_bits(cell->format, shape.size, cell->keys), 8);
}

typedef struct {
    uint8_t *bytes;
    Format format;
    const float *scales;
    int size, record_bits;
    int64_t origin, slots;
    uint32_t *ranges; // [range_slots, size], or NULL
    int64_t range_slots;
} PackedStrip;

SHARED_INLINE PackedStrip strip_of(PackedShape shape, const PackedCell *cell, StripKind kind) {
    bool coded = kind == STRIP_CODED;
    int64_t offset = coded                 ? coded_offset(shape, cell)
                     : kind == STRIP_SINKS ? spared_bytes(shape, cell, STRIP_RECENT)
                                           : 0;
    int64_t ranges = coded ? range_slots(shape, cell) : 0;
    Format format = *(coded ? &cell->format : &cell->spared);
    PackedStrip strip = {cell->bytes + offset,
                         format,
                         cell->scales,
                         shape.size,
                         record_bits(format, shape.size, cell->keys),
                         strip_origin(shape, kind),
                         strip_slots(shape, kind),
                         ranges ? (uint32_t *)(cell->bytes + ranges_offset(shape, cell)) : NULL,
                         ranges};
    return strip;
}

SHARED_INLINE int64_t strip_slot(const PackedStrip *strip, int64_t position) {
    return (position - strip->origin) % strip->slots;
}

// The last position before `end` that takes a slot. It is under the origin if none has yet.
SHARED_INLINE int64_t strip_position(const PackedStrip *strip, int64_t slot, int64_t end) {
    int64_t behind = strip_slot(strip, end - 1) - slot;
    return end - 1 - (behind < 0 ? behind + strip->slots : behind);
}

SHARED_INLINE PackedRecord strip_record(const PackedStrip *strip, int64_t slot) {
    int64_t first = slot - slot % BLOCK_TOKENS;
    PackedRecord record = {strip->bytes + first / 8 * strip->record_bits, strip->record_bits,
                           (int)lesser(strip->slots - first, BLOCK_TOKENS), (int)(slot - first)};
    return record;
}

SHARED_INLINE uint32_t *strip_ranges(const PackedStrip *strip, int64_t position) {
    return strip->ranges + (position / TOKEN_GROUP - strip->origin / TOKEN_GROUP) % strip->range_slots * strip->size;
}

// In the format's basis.
SHARED_INLINE void strip_read(float *x, const PackedStrip *strip, int64_t position) {
    PackedRecord record = strip_record(strip, strip_slot(strip, position));
    record_read_levels(x, record, strip->size, strip->format, position);
    if (strip->ranges) {
        const uint32_t *ranges = strip_ranges(strip, position);
        for (int i = 0; i < strip->size; i++)
            x[i] = scaling_apply(minmax_scaling(ranges[i], strip->format.bits), x[i]);
        return;
    }
    for (int size = format_group_size(strip->format, strip->size), group = 0; group * size < strip->size; group++)
        group_decode(x + group * size, size, record_header(record, strip->size, strip->format, group), strip->format,
                     strip->scales);
}

SHARED_INLINE int packed_cell_count(const PackedLayer *layer) {
    return layer->key_cells + layer->value_cells;
}

// A held position's vector.
SHARED_INLINE void packed_read_vector(float *x, const PackedLayer *layer, int cell, int64_t position) {
    StripKind kind = position < layer->shape.sinks                    ? STRIP_SINKS
                     : position < layer->length - layer->shape.recent ? STRIP_CODED
                                                                      : STRIP_RECENT;
    PackedStrip strip = strip_of(layer->shape, &layer->cells[cell], kind);
    strip_read(x, &strip, position);
    format_leave(x, strip.size, strip.format);
}
