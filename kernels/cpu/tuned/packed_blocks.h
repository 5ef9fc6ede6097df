// Decodes a block of a packed strip with its tokens in the lanes, straight from the layout of math/record.h. A unit of
// all tokens is 16 words, of which word w has token w in its low half and token w + 16 in its high one.
#pragma once

#include "kernels/cpu/tuned/shuffle.h"

enum {
    UNIT_WORDS = BLOCK_TOKENS / 2,
    UNIT_VECTORS = UNIT_WORDS / LANES,
    BLOCK_FLOATS = BLOCK_TOKENS / LANES,        // vectors
    SPAN = BLOCK_FLOATS > 4 ? BLOCK_FLOATS : 4, // vectors in a row of a tile
    RECORD_UNITS_MAX = 3 * HEAD_SIZE_MAX,       // with a header of 32 bits for each value
    HALVES_TABLE_VECTORS = 4,                   // that hold the levels of a fitted format in bf16
    HALVES_BITS_MAX = 6,
};

typedef Halves Unit[UNIT_VECTORS];
typedef Floats SpanRow[SPAN];

// What a word of a tile is. Its rows are channels or pairs of them, and its columns tokens in order or pairs of them.
typedef enum { ONE_FLOAT, CHANNEL_PAIR, TOKEN_PAIR } Packing;

// A strip, and its levels as tables.
typedef struct {
    PackedStrip strip;
    Floats levels[2];
    Halves bf16_levels[HALVES_TABLE_VECTORS];
} Reader;

// The tokens of a block of slots, the same in all cells.
typedef struct {
    int32_t positions[BLOCK_TOKENS];       // -1 if a slot holds none that is read
    Unit signs[HEAD_SIZE_MAX / UNIT_BITS]; // for fitted formats
} BlockTokens;

static inline bool reader_has_pairs(const Reader *reader) {
    Format format = reader->strip.format;
    bool is_bf16 = format.kind == FORMAT_BF16 || (format.kind == FORMAT_FITTED && format.bits <= HALVES_BITS_MAX);
    return is_bf16 && reader->strip.size % UNIT_BITS == 0 && PER_WORD == 2;
}

static void reader_start(Reader *reader, PackedStrip strip) {
    reader->strip = strip;
    if (strip.format.kind != FORMAT_FITTED)
        return;
    Levels levels = trellis_levels(strip.format.bits);
    float table[2 << HALVES_BITS_MAX];
    for (int i = 0, mask = (2 << strip.format.bits) - 1; i < 2 << HALVES_BITS_MAX; i++)
        table[i] = trellis_level(levels, i & mask);
    memcpy(reader->levels, table, sizeof reader->levels);
    row_from_floats(reader->bf16_levels, TYPE_BF16, table, HALVES_TABLE_VECTORS * 2 * LANES);
}

static void find_signs(BlockTokens *tokens, int size) {
    for (int first = 0; first < size; first += 32) {
        uint32_t signs[BLOCK_TOKENS];
        for (int token = 0; token < BLOCK_TOKENS; token++)
            signs[token] = trellis_signs(tokens->positions[token], first);
        for (int v = 0; v < UNIT_VECTORS; v++) {
            Words low = (Words)load(signs + v * LANES), high = (Words)load(signs + UNIT_WORDS + v * LANES);
            tokens->signs[first / UNIT_BITS][v] = (Halves)((low & 0xFFFF) | high << 16);
            tokens->signs[first / UNIT_BITS + 1][v] = (Halves)(low >> 16 | (high & 0xFFFF0000));
        }
    }
}

// The whole units of a block; in `room` if it is short.
static const uint16_t *block_units(uint16_t *room, PackedRecord record) {
    if (record.tokens == BLOCK_TOKENS)
        return record_unit(record, 0);
    int units = record.bits / UNIT_BITS;
    memset(room, 0, units * sizeof(Unit));
    for (; record.token < record.tokens; record.token++)
        for (int unit = 0; unit < units; unit++)
            room[unit * BLOCK_TOKENS + block_place(record.token)] = *record_unit(record, unit);
    return room;
}

INLINE Halves unit_load(const uint16_t *units, int unit, int vector) {
    return (Halves)load(units + unit * BLOCK_TOKENS + vector * 2 * LANES);
}

enum { FETCH_AHEAD = 4096 }; // bytes

// Each unit that is decoded asks for a later one. A burst of such requests would be dropped.
INLINE void fetch_ahead(const uint16_t *units, int count) {
    UNROLLED
    for (int unit = 0; unit < count; unit++)
        __builtin_prefetch((const char *)(units + unit * BLOCK_TOKENS) + FETCH_AHEAD);
}

// A field of each record, from bit `at` up, with other bits around it.
INLINE Halves field_load(const uint16_t *units, int vector, int first, int bits, int at) {
    int unit = first / UNIT_BITS, shift = first % UNIT_BITS;
    Halves x = unit_load(units, unit, vector);
    x = shift >= at ? x >> (shift - at) : x << (at - shift);
    return shift + bits > UNIT_BITS ? x | unit_load(units, unit + 1, vector) << (UNIT_BITS - shift + at) : x;
}

// One block on its way into a tile.
typedef struct {
    const Reader *reader;
    const BlockTokens *tokens;
    PackedRecord record;
    const uint16_t *units, *codes;
    float *out; // the block's part of the tile's first row
} Decoding;

// Two channels' halves, into a tile of pairs or else into units.
INLINE void put_halves(void *out, int channel, int vector, const Halves both[2], Packing packing) {
    Words first = (Words)both[0], second = (Words)both[1];
    if (packing == CHANNEL_PAIR) {
        ((SpanRow *)out)[channel / 2][0] = (Floats)((first & 0xFFFF) | second << 16);
        ((SpanRow *)out)[channel / 2][1] = (Floats)(first >> 16 | (second & 0xFFFF0000));
    } else if (packing == TOKEN_PAIR) {
        ((SpanRow *)out)[channel][0] = (Floats)first;
        ((SpanRow *)out)[channel + 1][0] = (Floats)second;
    } else {
        ((Unit *)out)[channel][vector] = both[0];
        ((Unit *)out)[channel + 1][vector] = both[1];
    }
}

// It leaves other bits above a code.
INLINE void read_codes(Unit *codes, const uint16_t *units, int size, int bits) {
    for (int first = 0; first < size; first += UNIT_BITS, units += bits * BLOCK_TOKENS)
        for (int v = 0; v < UNIT_VECTORS; v++) {
            fetch_ahead(units, v ? 0 : bits);
            UNROLLED_BY(16)
            for (int i = 0; i < UNIT_BITS; i++)
                codes[first + i][v] = field_load(units, v, i * bits, bits, 0);
        }
}

INLINE Halves bf16_level(const Halves *table, Halves index, int bits) {
    Halves level = pick_halves(table[0], table[1], index), is_high = (Halves)((index & 4 * LANES) != 0);
    return bits < HALVES_BITS_MAX ? level : (level & ~is_high) | (pick_halves(table[2], table[3], index) & is_high);
}

// trellis_subset, for 16 channels at once. For ONE_FLOAT it gives the levels' indices as read_codes does.
INLINE void read_fitted(void *restrict out, const Decoding *block, int bits, Packing packing) {
    const uint16_t *restrict units = block->units;
    int unit_count = block->reader->strip.size / UNIT_BITS;
    Halves table[HALVES_TABLE_VECTORS];
    for (int i = 0; i < HALVES_TABLE_VECTORS; i++)
        table[i] = block->reader->bf16_levels[i];
    for (int v = 0; v < UNIT_VECTORS; v++) {
        const uint16_t *rest = units + unit_count * BLOCK_TOKENS;
        Halves before = {0};
        for (int unit = 0; unit < unit_count; unit++, rest += (bits - 1) * BLOCK_TOKENS) {
            fetch_ahead(units + unit * bits * BLOCK_TOKENS, v ? 0 : bits + 1);
            Halves branches = unit_load(units, unit, v), signs = block->tokens->signs[unit][v];
            Halves low = (branches << 1 | before >> 15) ^ signs;
            Halves high = branches ^ (branches << 2 | before >> 14) ^ signs;
            const Halves subsets[] = {blend_bits(low, high << 1, 0x5555), blend_bits(low >> 1, high, 0x5555)};
            UNROLLED
            for (int i = 0; i < UNIT_BITS; i += 2) {
                Halves both[2];
                UNROLLED
                for (int j = 0; j < 2; j++) {
                    Halves above = bits > 1 ? field_load(rest, v, (i + j) * (bits - 1), bits - 1, 2) : (Halves){0};
                    Halves index = blend_bits(subsets[j] >> i, above, 3);
                    both[j] = packing == ONE_FLOAT ? index : bf16_level(table, index, bits);
                }
                put_halves(out, unit * UNIT_BITS + i, v, both, packing);
            }
            before = branches;
        }
    }
}

INLINE void read_width(Unit *codes, const Decoding *block, int bits, Packing packing) {
    const PackedStrip *strip = &block->reader->strip;
    if (strip->format.kind != FORMAT_FITTED)
        read_codes(codes, block->units, strip->size, bits);
    else if (PER_WORD == 1 || bits > HALVES_BITS_MAX || packing == ONE_FLOAT)
        read_fitted(codes, block, bits, ONE_FLOAT);
    else if (packing == TOKEN_PAIR)
        read_fitted(block->out, block, bits, TOKEN_PAIR);
    else
        read_fitted(block->out, block, bits, CHANNEL_PAIR);
}

INLINE void read_bf16(const Decoding *block, Packing packing) {
    const uint16_t *restrict units = block->units;
    float *restrict out = block->out;
    UNROLLED_BY(4)
    for (int channel = 0, size = block->reader->strip.size; channel < size; channel += 2) {
        fetch_ahead(units + channel * BLOCK_TOKENS, 2);
        put_halves(out, channel, 0, (Halves[]){unit_load(units, channel, 0), unit_load(units, channel + 1, 0)},
                   packing);
    }
}

// Fills a tile of pairs, or else gives the codes: in `room`, or the units themselves. Each width gets its own shifts.
static const uint16_t *read_block(Unit *room, const Decoding *block, Packing packing) {
#define WIDTH(bits)                                                                                                    \
    case bits:                                                                                                         \
        read_width(room, block, bits, packing);                                                                        \
        return (const uint16_t *)room
    switch (block->reader->strip.format.bits) {
        WIDTH(1);
        WIDTH(2);
        WIDTH(3);
        WIDTH(4);
        WIDTH(5);
        WIDTH(6);
        WIDTH(7);
        WIDTH(8);
    default:
        if (PER_WORD == 2 && packing == TOKEN_PAIR)
            read_bf16(block, TOKEN_PAIR);
        else if (PER_WORD == 2 && packing == CHANNEL_PAIR)
            read_bf16(block, CHANNEL_PAIR);
        return block->units;
    }
#undef WIDTH
}

// The bits of `count` units, in the order of the tokens.
INLINE void units_widen(uint32_t *restrict out, const uint16_t *restrict units, int count) {
    for (int v = 0; v < UNIT_VECTORS; v++) {
        Words low = (Words)unit_load(units, 0, v), high = count > 1 ? (Words)unit_load(units, 1, v) : (Words){0};
        store(out + v * LANES, (Floats)((low & 0xFFFF) | high << 16));
        store(out + UNIT_WORDS + v * LANES, (Floats)(low >> 16 | (high & 0xFFFF0000)));
    }
}

static void read_headers(uint32_t *headers, const PackedStrip *strip, PackedRecord record, const uint16_t *units,
                         const BlockTokens *tokens, int group) {
    int bits = format_group_bits(strip->format);
    if (strip->ranges) {
        const uint32_t *ranges = NULL;
        for (int token = 0, current = -1; token < BLOCK_TOKENS; token++) {
            int position = tokens->positions[token];
            if (position >= 0 && position / TOKEN_GROUP != current) {
                current = position / TOKEN_GROUP;
                ranges = strip_ranges(strip, position);
            }
            headers[token] = ranges ? ranges[group] : 0;
        }
    } else if (bits && bits % UNIT_BITS == 0) {
        units_widen(headers, units + (strip->size * strip->format.bits + group * bits) / UNIT_BITS * BLOCK_TOKENS,
                    bits / UNIT_BITS);
    } else {
        memset(headers, 0, BLOCK_TOKENS * sizeof *headers);
        for (; bits && record.token < record.tokens; record.token++)
            headers[record.token] = record_header(record, strip->size, strip->format, group);
    }
}

// With the kind known, the format's own definition vectorizes over the tokens.
INLINE void decode_as(const Decoding *block, FormatKind kind) {
    const PackedStrip *strip = &block->reader->strip;
    Format format = strip->format;
    format.kind = kind;
    bool is_cast = kind == FORMAT_EXACT || kind == FORMAT_F16 || kind == FORMAT_BF16; // whose codes are the units
    int group_size = strip->ranges ? 1 : format_group_size(format, strip->size), units = kind == FORMAT_EXACT ? 2 : 1;
    uint32_t mask = (uint32_t)((UINT64_C(1) << format.bits) - 1), headers[BLOCK_TOKENS], codes[BLOCK_TOKENS];
    for (int first = 0; first < strip->size; first += group_size) {
        float scales[BLOCK_TOKENS], zeros[BLOCK_TOKENS], offsets[BLOCK_TOKENS], squares[BLOCK_TOKENS] = {0};
        read_headers(headers, strip, block->record, block->units, block->tokens, first / group_size);
        for (int token = 0; token < BLOCK_TOKENS; token++) {
            LevelScaling scaling = group_scaling(headers[token], format, strip->scales);
            scales[token] = scaling.scale;
            zeros[token] = scaling.zero;
            offsets[token] = scaling.offset;
        }
        for (int channel = first; channel < first + group_size; channel++) {
            float *restrict out = block->out + channel * SPAN * LANES;
            if (is_cast)
                fetch_ahead(block->units + channel * units * BLOCK_TOKENS, units);
            units_widen(codes, block->codes + channel * units * BLOCK_TOKENS, units);
            LOOP_IN_REGISTERS
            for (int token = 0; token < BLOCK_TOKENS; token++) {
                float level = code_level(codes[token] & mask, format);
                squares[token] += level * level;
                out[token] =
                    is_cast ? level : scaling_apply((LevelScaling){scales[token], zeros[token], offsets[token]}, level);
            }
        }
        for (int channel = first; kind == FORMAT_LLOYD && channel < first + group_size; channel++)
            for (int token = 0; token < BLOCK_TOKENS; token++)
                block->out[channel * SPAN * LANES + token] /= sqrtf(squares[token]);
    }
}

// Beyond a table of two vectors, this is trellis_level without its division.
static void decode_fitted(const Decoding *block) {
    const Reader *reader = block->reader;
    int count = 2 << reader->strip.format.bits;
    Levels levels = trellis_levels(reader->strip.format.bits);
    Floats low = reader->levels[0], high = reader->levels[1];
    float step = levels.gain / levels.half_count, bend = levels.bend / (levels.gain * levels.gain);
    for (int channel = 0, size = reader->strip.size; channel < size; channel++)
        for (int v = 0; v < BLOCK_FLOATS; v++) {
            Words index = (Words)unit_load(block->codes, channel, v % UNIT_VECTORS) >> (v / UNIT_VECTORS * 16);
            Floats x = __builtin_convertvector((Ints)(index & (count - 1)), Floats) * step + (step / 2 - levels.gain);
            store(block->out + (channel * SPAN + v) * LANES,
                  count <= 2 * LANES ? pick(low, high, index) : x * inverse_root(1 - bend * x * x));
        }
}

// Any format and size, one token at a time.
static void decode_tokens(const Decoding *block) {
    const PackedStrip *strip = &block->reader->strip;
    for (int token = 0; token < BLOCK_TOKENS; token++) {
        float x[HEAD_SIZE_MAX] = {0};
        if (block->tokens->positions[token] >= 0)
            strip_read(x, strip, block->tokens->positions[token]);
        for (int channel = 0; channel < strip->size; channel++)
            block->out[channel * SPAN * LANES + token] = x[channel];
    }
}

// Kinds that are read alike share their code.
static void decode_floats(const Decoding *block) {
#define AS(kind)                                                                                                       \
    case kind:                                                                                                         \
        decode_as(block, kind);                                                                                        \
        break
    switch (block->reader->strip.format.kind) {
        AS(FORMAT_EXACT);
        AS(FORMAT_F16);
        AS(FORMAT_BF16);
        AS(FORMAT_E4M3);
        AS(FORMAT_E5M2);
        AS(FORMAT_SCALED_E4M3);
        AS(FORMAT_DICTIONARY);
        AS(FORMAT_MIDPOINT);
        AS(FORMAT_GGML_OFFSET);
        AS(FORMAT_GGML_IQ4);
        AS(FORMAT_VLLM_FP8);
        AS(FORMAT_VLLM_INT4);
        AS(FORMAT_LLOYD);
        AS(FORMAT_MXFP4);
    case FORMAT_KIVI:
        AS(FORMAT_MINMAX);
    case FORMAT_VLLM_INT8:
        AS(FORMAT_SYMMETRIC);
    case FORMAT_SEARCHED:
    case FORMAT_GGML_SIGNED:
    case FORMAT_GGML_REFITTED:
    case FORMAT_GGML_Q8:
        AS(FORMAT_ABSMAX);
    case FORMAT_FITTED:
        decode_fitted(block);
        break;
    case FORMAT_PLUGIN:
        decode_tokens(block);
    }
#undef AS
}

// A token's values are those in the tile times its factor.
static void decode_block(float *out, float *factors, const Reader *reader, const BlockTokens *tokens, int64_t slot,
                         Packing packing) {
    const PackedStrip *strip = &reader->strip;
    Decoding block = {reader, tokens, strip_record(strip, slot), .out = out};
    for (int token = 0; token < BLOCK_TOKENS; token++)
        factors[token] = 1;
    if (strip->size % UNIT_BITS) {
        decode_tokens(&block);
        return;
    }
    uint16_t padded[RECORD_UNITS_MAX * BLOCK_TOKENS];
    Unit codes[HEAD_SIZE_MAX];
    block.units = block_units(padded, block.record);
    block.codes = read_block(codes, &block, packing);
    if (packing == ONE_FLOAT)
        decode_floats(&block);
    if (strip->format.kind != FORMAT_FITTED)
        return;
    uint32_t headers[BLOCK_TOKENS];
    units_widen(headers, block.units + strip->size * strip->format.bits / UNIT_BITS * BLOCK_TOKENS, 1);
    for (int token = 0; token < BLOCK_TOKENS; token++)
        factors[token] = group_scaling(headers[token], (Format){.kind = FORMAT_FITTED}, NULL).scale;
}
