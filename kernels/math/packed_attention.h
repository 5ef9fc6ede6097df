// What fast attention over a packed layer shares between devices. It never leaves a format's basis for a token: queries
// enter it once, and mixed values leave it once. A centre adds the same to all scores, and so is left out of them. Only
// keys that are held before RoPE must each be restored.
//
// Each strip is cut into stretches of slots, which leave partial results to be merged in order.
#pragma once

#include "kernels/math/packed.h"

// The cells that one head's query meets, from that of its KV head on.
SHARED_INLINE int packed_key_parts(const PackedLayer *layer) {
    return layer->latent ? packed_cell_count(layer) : 1;
}

SHARED_INLINE int packed_value_parts(const PackedLayer *layer) {
    return layer->value_cells / layer->key_cells;
}

SHARED_INLINE int packed_value_cell(const PackedLayer *layer, int kv_head, int part) {
    return layer->key_cells + kv_head * packed_value_parts(layer) + part;
}

SHARED_INLINE bool cell_is_before_rope(const PackedCell *cell) {
    return format_is_before_rope(cell->format, cell->keys);
}

// The values of a head that turn with column `pair` of a table that has `pairs` cosines.
typedef struct {
    int left, right;
} RopePair;

SHARED_INLINE RopePair rope_pair(int pair, int pairs, int size, bool interleaved) {
    int left = interleaved ? size - 2 * (pairs - pair) : pair;
    RopePair both = {left, left + (interleaved ? 1 : pairs)};
    return both;
}

typedef struct {
    StripKind kind;
    int64_t first, count; // slots
} SlotStretch;

SHARED_INLINE int strip_stretches(const PackedLayer *layer, StripKind kind, int64_t slots) {
    PositionSpan span = strip_span(layer->shape, kind, layer->length);
    return span.first < span.end ? (int)divide_up(strip_used_slots(layer->shape, kind, layer->length), slots) : 0;
}

// Work on the device. A partial result is the largest score, the sum of the weights beside it, and the mixed values.
typedef struct {
    int64_t slots; // of a stretch; a multiple of BLOCK_TOKENS
    int count;     // of stretches
    int heads, query_size, partial_size;
    float *queries;  // [for spared tokens, for coded ones][heads][query_size]
    float *partials; // [heads][count][partial_size]
} Stretches;

enum { PARTIAL_MAX, PARTIAL_SUM, PARTIAL_VALUES };

// Without its memory.
SHARED_INLINE Stretches stretches_of(const PackedLayer *layer, int heads, int64_t slots) {
    Stretches made = {slots,
                      strip_stretches(layer, STRIP_SINKS, slots) + strip_stretches(layer, STRIP_CODED, slots) +
                          strip_stretches(layer, STRIP_RECENT, slots),
                      heads,
                      packed_key_parts(layer) * layer->shape.size,
                      PARTIAL_VALUES + packed_value_parts(layer) * layer->shape.size,
                      NULL,
                      NULL};
    return made;
}

// For up to `count` stretches.
SHARED_INLINE size_t stretches_bytes(const Stretches *stretches, int64_t count) {
    return stretches->heads * (2 * stretches->query_size + count * stretches->partial_size) * sizeof(float);
}

SHARED_INLINE void stretches_place(Stretches *stretches, void *memory) {
    stretches->queries = (float *)memory;
    stretches->partials = stretches->queries + 2 * stretches->heads * stretches->query_size;
}

SHARED_INLINE SlotStretch stretch_at(const Stretches *stretches, const PackedLayer *layer, int index) {
    int64_t slots = stretches->slots;
    int sinks = strip_stretches(layer, STRIP_SINKS, slots), coded = strip_stretches(layer, STRIP_CODED, slots);
    StripKind kind = index < sinks ? STRIP_SINKS : index < sinks + coded ? STRIP_CODED : STRIP_RECENT;
    int64_t first = (index - (kind == STRIP_SINKS ? 0 : kind == STRIP_CODED ? sinks : sinks + coded)) * slots;
    SlotStretch stretch = {kind, first, lesser(slots, strip_used_slots(layer->shape, kind, layer->length) - first)};
    return stretch;
}

SHARED_INLINE float *stretches_query(const Stretches *stretches, bool coded, int head) {
    return stretches->queries + (coded * stretches->heads + head) * stretches->query_size;
}

SHARED_INLINE float *stretches_partial(const Stretches *stretches, int head, int index) {
    return stretches->partials + ((int64_t)head * stretches->count + index) * stretches->partial_size;
}

// Mixes one part of the values of a head, and of those only every `step`th from `first` on. Scores are in base 2.
SHARED_INLINE void stretches_merge(float *spared, float *coded, const Stretches *stretches, const PackedLayer *layer,
                                   int head, int part, int first, int step) {
    int size = layer->shape.size, first_coded = strip_stretches(layer, STRIP_SINKS, stretches->slots);
    int coded_end = first_coded + strip_stretches(layer, STRIP_CODED, stretches->slots);
    float max = -INFINITY, sum = 0;
    for (int index = 0; index < stretches->count; index++)
        max = fmaxf(max, stretches_partial(stretches, head, index)[PARTIAL_MAX]);
    for (int index = 0; index < stretches->count; index++) {
        const float *partial = stretches_partial(stretches, head, index);
        sum += partial[PARTIAL_SUM] * exp2f(partial[PARTIAL_MAX] - max);
    }
    for (int i = first; i < size; i += step)
        spared[i] = coded[i] = 0;
    for (int index = 0; index < stretches->count; index++) {
        const float *partial = stretches_partial(stretches, head, index);
        float weight = exp2f(partial[PARTIAL_MAX] - max) / sum;
        float *mixed = index >= first_coded && index < coded_end ? coded : spared;
        for (int i = first; i < size; i += step)
            mixed[i] += weight * partial[PARTIAL_VALUES + part * size + i];
    }
}
