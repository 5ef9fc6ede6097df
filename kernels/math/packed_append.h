// The steps that add tokens to a cell of a packed layer: first any ranges, then each strip in its order. Within a step,
// groups of tokens and blocks of slots can be taken at once.
#pragma once

#include "kernels/math/packed.h"

// Of the layer's last in.rows tokens, for one cell. `x` and `headers` are scratch of a head's size.
typedef struct {
    PackedShape shape;
    const PackedCell *cell;
    Matrix in;
    int64_t start, end;
    float *x;
    uint32_t *headers;
} Appender;

SHARED_INLINE Appender appender_of(const PackedLayer *layer, int cell, Matrix in, float *x, uint32_t *headers) {
    Appender appender = {layer->shape,
                         &layer->cells[cell],
                         matrix_cols(in, cell * layer->shape.size, layer->shape.size),
                         layer->length - in.rows,
                         layer->length,
                         x,
                         headers};
    return appender;
}

// What a strip gains between two lengths.
SHARED_INLINE PositionSpan strip_news(PackedShape shape, StripKind kind, int64_t start, int64_t end) {
    PositionSpan news = strip_span(shape, kind, end);
    news.first = greater(news.first, strip_span(shape, kind, start).end);
    return news;
}

// A range of slots can start inside a block, and pass a short one.
SHARED_INLINE int64_t strip_new_blocks(PackedShape shape, StripKind kind, int64_t start, int64_t end) {
    PositionSpan news = strip_news(shape, kind, start, end);
    int64_t count = news.end - news.first;
    return lesser(lesser(count, count / BLOCK_TOKENS + 3), divide_up(strip_slots(shape, kind), BLOCK_TOKENS));
}

SHARED_INLINE int64_t strip_new_groups(PackedShape shape, int64_t start, int64_t end) {
    PositionSpan news = strip_news(shape, STRIP_CODED, start, end);
    return token_group_count(news.first, news.end - news.first);
}

// In the basis of a strip's format.
SHARED_INLINE void appender_load(const Appender *appender, StripKind kind, int64_t position) {
    int size = appender->shape.size;
    Format spared = appender->cell->spared;
    if (position < appender->start) {
        PackedStrip recent = strip_of(appender->shape, appender->cell, STRIP_RECENT);
        strip_read(appender->x, &recent, position);
    } else {
        const float *row = (const float *)matrix_at(appender->in, position - appender->start, 0);
        for (int i = 0; i < size; i++)
            appender->x[i] = row[i];
        if (kind == STRIP_CODED && appender->shape.recent && spared.kind == FORMAT_F16)
            format_wait(appender->x, size, spared);
    }
    if (kind == STRIP_CODED)
        format_enter(appender->x, size, appender->cell->format);
}

// For one of strip_new_groups. A group gets its ranges when its first token leaves the recent window, which by then
// has all the others. `low` and `high` are scratch of a head's size.
SHARED_INLINE void append_ranges(const Appender *appender, int64_t index, float *low, float *high) {
    PackedShape shape = appender->shape;
    PackedStrip strip = strip_of(shape, appender->cell, STRIP_CODED);
    int64_t group = strip_news(shape, STRIP_CODED, appender->start, appender->end).first / TOKEN_GROUP + index;
    int64_t first = greater(group * TOKEN_GROUP, shape.sinks);
    if (!strip.ranges || first < appender->start - shape.recent)
        return;
    for (int64_t position = first; position < (group + 1) * TOKEN_GROUP; position++) {
        appender_load(appender, STRIP_CODED, position);
        for (int i = 0; i < shape.size; i++) {
            low[i] = position == first || appender->x[i] < low[i] ? appender->x[i] : low[i];
            high[i] = position == first || appender->x[i] > high[i] ? appender->x[i] : high[i];
        }
    }
    uint32_t *ranges = strip_ranges(&strip, first);
    for (int i = 0; i < shape.size; i++)
        ranges[i] = f16_pair(low[i], high[i]);
}

// The position that a token of one of strip_new_blocks gets now, or -1.
SHARED_INLINE int64_t new_position(const PackedStrip *strip, PositionSpan news, int64_t index, int token) {
    int64_t block = (strip_slot(strip, news.first) / BLOCK_TOKENS + index) % divide_up(strip->slots, BLOCK_TOKENS);
    int64_t slot = block * BLOCK_TOKENS + token, position = strip_position(strip, slot, news.end);
    return slot < strip->slots && position >= news.first ? position : -1;
}

// Leaves levels and headers in the scratch. A header of all ones is a NaN, for levels whose codes have none.
SHARED_INLINE void appender_encode(const Appender *appender, const PackedStrip *strip, StripKind kind,
                                   int64_t position) {
    Format format = strip->format;
    appender_load(appender, kind, position);
    if (strip->ranges) {
        const uint32_t *ranges = strip_ranges(strip, position);
        for (int i = 0; i < strip->size; i++)
            appender->x[i] = minmax_level(appender->x[i], minmax_scaling(ranges[i], format.bits), format.bits);
        return;
    }
    for (int size = format_group_size(format, strip->size), group = 0; group * size < strip->size; group++) {
        float *levels = appender->x + group * size;
        uint32_t header = group_encode(levels, size, format, strip->scales, position);
        appender->headers[group] = isnan(largest_magnitude(levels, size)) ? UINT32_MAX : header;
    }
}

SHARED_INLINE void appender_write(const Appender *appender, const PackedStrip *strip, int64_t position) {
    record_write(strip_record(strip, strip_slot(strip, position)), appender->x, appender->headers, strip->size,
                 strip->format, position);
}
