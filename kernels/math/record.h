// A record is one vector's codes and then its groups' headers, without gaps, low bits first. The codes of a fitted
// format are split: first each one's branch, then the rest of its level's index, counted with the signs flipped back.
//
// BLOCK_TOKENS records make a block, in which they take turns 16 bits at a time, so that one load has the same code of
// many tokens. A full block has its tokens in the order 0, 16, 1, 17 and so on. What a record has beyond whole units
// comes last, one token after another.
#pragma once

#include "kernels/math/format.h"

enum { BLOCK_TOKENS = 32, UNIT_BITS = 16 };

// Without the ranges of a format that spans tokens.
SHARED_INLINE int record_bits(Format format, int size, bool keys) {
    int groups = format_spans_tokens(format, keys) ? 0 : size / format_group_size(format, size);
    return size * format.bits + groups * format_group_bits(format);
}

// Levels of whole steps have consecutive codes. This is that of code 0.
SHARED_INLINE float lowest_even_level(Format format) {
    bool has_offset = format.kind == FORMAT_MINMAX || format.kind == FORMAT_KIVI || format.kind == FORMAT_GGML_OFFSET ||
                      format.kind == FORMAT_VLLM_INT4 || format.kind == FORMAT_PLUGIN;
    return has_offset ? 0 : lowest_code(format.bits) + (format.kind == FORMAT_MIDPOINT ? 0.5f : 0);
}

// The code of a fitted format is here its level's whole index.
SHARED_INLINE float code_level(uint32_t code, Format format) {
    switch (format.kind) {
    case FORMAT_EXACT:
        return float_from_bits(code);
    case FORMAT_F16:
        return f16_to_float((uint16_t)code);
    case FORMAT_BF16:
        return bf16_to_float((uint16_t)code);
    case FORMAT_E4M3:
    case FORMAT_SCALED_E4M3:
    case FORMAT_VLLM_FP8:
        return e4m3_level(code);
    case FORMAT_E5M2:
        return f16_to_float((uint16_t)(code << 8));
    case FORMAT_GGML_IQ4:
        return iq4_level(code);
    case FORMAT_LLOYD:
        return lloyd_level(code, format.bits);
    case FORMAT_MXFP4:
        return mxfp4_level(code);
    case FORMAT_FITTED:
        return trellis_level(trellis_levels(format.bits), (int)code);
    default:
        return (float)(int32_t)code + lowest_even_level(format);
    }
}

// Any code for a NaN that has none.
SHARED_INLINE uint32_t level_code(float level, Format format) {
    switch (format.kind) {
    case FORMAT_EXACT:
        return float_to_bits(level);
    case FORMAT_F16:
        return f16_from_float(level);
    case FORMAT_BF16:
        return bf16_from_float(level);
    case FORMAT_E4M3:
    case FORMAT_SCALED_E4M3:
    case FORMAT_VLLM_FP8:
        return e4m3_code(level);
    case FORMAT_E5M2:
        return f16_from_float(level) >> 8;
    case FORMAT_GGML_IQ4:
    case FORMAT_LLOYD:
    case FORMAT_MXFP4:
        for (uint32_t code = 1; code < 1u << format.bits; code++)
            if (float_to_bits(code_level(code, format)) == float_to_bits(level))
                return code;
        return 0;
    case FORMAT_FITTED:
        return isnan(level) ? 0 : trellis_index(trellis_levels(format.bits), level);
    default:
        return isnan(level) ? 0 : (uint32_t)(level - lowest_even_level(format));
    }
}

typedef struct {
    uint8_t *block;
    int bits;          // of each record
    int tokens, token; // in the block, and this one
} PackedRecord;

SHARED_INLINE int block_place(int token) {
    return token % (BLOCK_TOKENS / 2) * 2 + token / (BLOCK_TOKENS / 2);
}

// Of a whole unit.
SHARED_INLINE uint16_t *record_unit(PackedRecord record, int unit) {
    int place = record.tokens == BLOCK_TOKENS ? block_place(record.token) : record.token;
    return (uint16_t *)record.block + unit * record.tokens + place;
}

// The first bit in the block of the record's part of a unit.
SHARED_INLINE int record_remainder(PackedRecord record) {
    int count = record.bits % UNIT_BITS;
    return (record.bits - count) * record.tokens + count * record.token;
}

SHARED_INLINE uint32_t unit_get(PackedRecord record, int unit) {
    if (unit < record.bits / UNIT_BITS)
        return *record_unit(record, unit);
    uint32_t value = 0;
    for (int i = 0, bit = record_remainder(record); i < record.bits % UNIT_BITS; i++, bit++)
        value |= (record.block[bit / 8] >> bit % 8 & 1u) << i;
    return value;
}

// Parts of units share bytes, so a block's records that have them must not be written at once.
SHARED_INLINE void unit_set(PackedRecord record, int unit, uint32_t value) {
    if (unit < record.bits / UNIT_BITS) {
        *record_unit(record, unit) = (uint16_t)value;
        return;
    }
    for (int i = 0, bit = record_remainder(record); i < record.bits % UNIT_BITS; i++, bit++)
        record.block[bit / 8] = (uint8_t)((record.block[bit / 8] & ~(1u << bit % 8)) | (value >> i & 1) << bit % 8);
}

// Reads or writes a record's bits in order.
typedef struct {
    PackedRecord record;
    int unit, count;
    uint64_t waiting; // `count` bits
} BitCursor;

SHARED_INLINE uint32_t cursor_take(BitCursor *cursor, int bits) {
    for (; cursor->count < bits; cursor->count += UNIT_BITS)
        cursor->waiting |= (uint64_t)unit_get(cursor->record, cursor->unit++) << cursor->count;
    uint32_t value = (uint32_t)(cursor->waiting & ((UINT64_C(1) << bits) - 1));
    cursor->waiting >>= bits;
    cursor->count -= bits;
    return value;
}

SHARED_INLINE BitCursor cursor_at(PackedRecord record, int bit) {
    BitCursor cursor = {record, bit / UNIT_BITS, 0, 0};
    cursor_take(&cursor, bit % UNIT_BITS);
    return cursor;
}

SHARED_INLINE void cursor_put(BitCursor *cursor, uint32_t value, int bits) {
    cursor->waiting |= (value & ((UINT64_C(1) << bits) - 1)) << cursor->count;
    for (cursor->count += bits; cursor->count >= UNIT_BITS; cursor->count -= UNIT_BITS) {
        unit_set(cursor->record, cursor->unit++, (uint32_t)cursor->waiting);
        cursor->waiting >>= UNIT_BITS;
    }
}

SHARED_INLINE void trellis_put(BitCursor *cursor, const float *levels, int size, Format format, int64_t position) {
    for (uint32_t i = 0, branches = 0, signs = 0; i < (uint32_t)size; i++, signs >>= 1) {
        signs = i % 32 ? signs : trellis_signs(position, (int)i);
        branches = branches << 1 | ((level_code(levels[i], format) >> 1 ^ signs ^ branches >> 1) & 1);
        cursor_put(cursor, branches, 1);
    }
    for (int i = 0; i < size; i++)
        cursor_put(cursor, level_code(levels[i], format) >> 2, format.bits - 1);
}

SHARED_INLINE void trellis_take(float *levels, PackedRecord record, int size, Format format, int64_t position) {
    BitCursor of_branches = cursor_at(record, 0), of_rest = cursor_at(record, size);
    for (uint32_t i = 0, branches = 0, signs = 0; i < (uint32_t)size; i++, signs >>= 1) {
        signs = i % 32 ? signs : trellis_signs(position, (int)i);
        branches = branches << 1 | cursor_take(&of_branches, 1);
        uint32_t subset = trellis_subset(branches) ^ (signs & 1) * 3;
        levels[i] = code_level(cursor_take(&of_rest, format.bits - 1) << 2 | subset, format);
    }
}

// The headers are as many as the record has room for.
SHARED_INLINE void record_write(PackedRecord record, const float *levels, const uint32_t *headers, int size,
                                Format format, int64_t position) {
    BitCursor cursor = cursor_at(record, 0);
    if (format.kind == FORMAT_FITTED)
        trellis_put(&cursor, levels, size, format, position);
    else
        for (int i = 0; i < size; i++)
            cursor_put(&cursor, level_code(levels[i], format), format.bits);
    for (int bit = size * format.bits; bit < record.bits; bit += format_group_bits(format))
        cursor_put(&cursor, *headers++, format_group_bits(format));
    unit_set(record, cursor.unit, (uint32_t)cursor.waiting);
}

SHARED_INLINE void record_read_levels(float *levels, PackedRecord record, int size, Format format, int64_t position) {
    BitCursor cursor = cursor_at(record, 0);
    if (format.kind == FORMAT_FITTED)
        trellis_take(levels, record, size, format, position);
    else
        for (int i = 0; i < size; i++)
            levels[i] = code_level(cursor_take(&cursor, format.bits), format);
}

SHARED_INLINE uint32_t record_header(PackedRecord record, int size, Format format, int group) {
    BitCursor cursor = cursor_at(record, size * format.bits + group * format_group_bits(format));
    return cursor_take(&cursor, format_group_bits(format));
}
