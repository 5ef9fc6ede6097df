// The definition of every cache format: what a head's vector becomes when it is stored and read back, and its size.
#pragma once

#include <stdbool.h>

#include "kernels/math/ggml_codes.h"
#include "kernels/math/plugin_codes.h"
#include "kernels/math/scale_search.h"
#include "kernels/math/trellis.h"
#include "kernels/math/vllm_codes.h"

enum { HEAD_SIZE_MAX = 256, SCALES_MAX = 32, TOKEN_GROUP = 32 };

typedef enum {
    FORMAT_EXACT,
    FORMAT_F16,
    FORMAT_BF16,
    FORMAT_E4M3,
    FORMAT_E5M2,
    FORMAT_SCALED_E4M3,
    FORMAT_MINMAX,
    FORMAT_ABSMAX,
    FORMAT_SEARCHED,
    FORMAT_DICTIONARY,
    FORMAT_SYMMETRIC,
    FORMAT_MIDPOINT,
    FORMAT_KIVI,
    FORMAT_GGML_SIGNED,
    FORMAT_GGML_REFITTED,
    FORMAT_GGML_OFFSET,
    FORMAT_GGML_Q8,
    FORMAT_GGML_IQ4,
    FORMAT_VLLM_INT8,
    FORMAT_VLLM_FP8,
    FORMAT_VLLM_INT4,
    FORMAT_LLOYD,
    FORMAT_MXFP4,
    FORMAT_PLUGIN,
    FORMAT_FITTED, // on vectors that its cell's table has transformed; see cache/fitted.h
} FormatKind;

typedef struct {
    FormatKind kind;
    int bits;           // of one code
    int group;          // values that share a scale; 0 for the whole vector
    int index_bits;     // that pick a scale of FORMAT_DICTIONARY, sign included
    int rotation_limit; // on the block of the rotation, unless it is 0
    bool rotated;
    bool after_rope; // where FORMAT_FITTED transforms keys

    const KvcalFormat *plugin; // of FORMAT_PLUGIN
} Format;

// The values that turn together: the largest power of two that divides the size, within the limit. 0 if none do.
SHARED_INLINE int format_rotation(Format format, int size) {
    int block = format.rotated ? size & -size : 0;
    return format.rotation_limit && format.rotation_limit < block ? format.rotation_limit : block;
}

// The numbers that the format needs fitted for each layer and side, up to SCALES_MAX.
SHARED_INLINE int format_scale_count(Format format) {
    return format.kind == FORMAT_DICTIONARY ? 1 << (format.index_bits - 1) : format.kind == FORMAT_SCALED_E4M3;
}

// Whether each channel shares its range over a group of tokens. Such keys may be read only once the group is complete,
// which a recent window of TOKEN_GROUP ensures.
SHARED_INLINE bool format_spans_tokens(Format format, bool keys) {
    return keys && format.kind == FORMAT_KIVI;
}

SHARED_INLINE bool format_is_before_rope(Format format, bool keys) {
    return keys && format.kind == FORMAT_FITTED && !format.after_rope;
}

// Some of the rows that start at position `start`. Groups begin where the position is a multiple of TOKEN_GROUP.
typedef struct {
    int64_t first;
    int count;
} TokenGroup;

SHARED_INLINE int64_t token_group_count(int64_t start, int64_t rows) {
    return rows ? divide_up(start % TOKEN_GROUP + rows, TOKEN_GROUP) : 0;
}

SHARED_INLINE TokenGroup token_group(int64_t start, int64_t rows, int64_t index) {
    int64_t end = (index + 1) * TOKEN_GROUP - start % TOKEN_GROUP, first = index ? end - TOKEN_GROUP : 0;
    TokenGroup group = {first, (int)((end < rows ? end : rows) - first)};
    return group;
}

// What a group holds beside its codes.
SHARED_INLINE int format_group_bits(Format format) {
    switch (format.kind) {
    case FORMAT_EXACT:
    case FORMAT_F16:
    case FORMAT_BF16:
    case FORMAT_E4M3:
    case FORMAT_E5M2:
    case FORMAT_SCALED_E4M3:
        return 0;
    case FORMAT_DICTIONARY:
        return format.index_bits;
    case FORMAT_PLUGIN:
        return format.plugin->header_bits;
    case FORMAT_MXFP4:
        return 8;
    case FORMAT_ABSMAX:
    case FORMAT_SEARCHED:
    case FORMAT_MIDPOINT:
    case FORMAT_GGML_SIGNED:
    case FORMAT_GGML_REFITTED:
    case FORMAT_GGML_Q8:
    case FORMAT_GGML_IQ4:
    case FORMAT_LLOYD:
    case FORMAT_FITTED:
        return 16;
    case FORMAT_MINMAX:
    case FORMAT_SYMMETRIC:
    case FORMAT_KIVI:
    case FORMAT_GGML_OFFSET:
    case FORMAT_VLLM_INT8:
    case FORMAT_VLLM_FP8:
    case FORMAT_VLLM_INT4:
        return 32;
    }
    return 0;
}

// The codes and scales of the vectors of `count` tokens from position `first` on.
SHARED_INLINE int64_t format_bits(Format format, int size, bool keys, int64_t first, int64_t count) {
    int64_t groups = format_spans_tokens(format, keys) ? size * token_group_count(first, count)
                                                       : count * (format.group ? size / format.group : 1);
    return count * size * format.bits + groups * format_group_bits(format);
}

SHARED_INLINE void group_round_trip(float *x, int count, Format format, const float *scales, int64_t position) {
    switch (format.kind) {
    case FORMAT_EXACT:
        break;
    case FORMAT_F16:
        for (int i = 0; i < count; i++)
            x[i] = f16_round_saturating(x[i]);
        break;
    case FORMAT_BF16:
        for (int i = 0; i < count; i++)
            x[i] = bf16_to_float(bf16_from_float(x[i]));
        break;
    case FORMAT_E4M3:
    case FORMAT_SCALED_E4M3:
        e4m3_round_trip(x, count, format.kind == FORMAT_E4M3 ? 1 : scales[0]);
        break;
    case FORMAT_E5M2:
        for (int i = 0; i < count; i++)
            x[i] = e5m2_round(x[i]);
        break;
    case FORMAT_MINMAX:
    case FORMAT_KIVI:
        minmax_round_trip(x, count, 1, format.bits);
        break;
    case FORMAT_ABSMAX:
        signed_round_trip(x, count, format.bits, absmax_scale(x, count, format.bits));
        break;
    case FORMAT_SEARCHED:
        signed_round_trip(x, count, format.bits, searched_scale(x, count, format.bits));
        break;
    case FORMAT_DICTIONARY:
        signed_round_trip(x, count, format.bits,
                          dictionary_scale(x, count, format.bits, scales, format_scale_count(format)));
        break;
    case FORMAT_SYMMETRIC:
        signed_round_trip(x, count, format.bits, symmetric_scale(x, count, format.bits));
        break;
    case FORMAT_MIDPOINT:
        midpoint_round_trip(x, count, format.bits);
        break;
    case FORMAT_GGML_SIGNED:
        ggml_signed_round_trip(x, count, format.bits);
        break;
    case FORMAT_GGML_REFITTED:
    case FORMAT_GGML_IQ4:
        ggml_refitted_round_trip(x, count, format.kind == FORMAT_GGML_REFITTED);
        break;
    case FORMAT_GGML_OFFSET:
        ggml_offset_round_trip(x, count, format.bits);
        break;
    case FORMAT_GGML_Q8:
        ggml_q8_round_trip(x, count);
        break;
    case FORMAT_VLLM_INT8:
        vllm_int8_round_trip(x, count);
        break;
    case FORMAT_VLLM_FP8:
        vllm_fp8_round_trip(x, count);
        break;
    case FORMAT_VLLM_INT4:
        vllm_int4_round_trip(x, count);
        break;
    case FORMAT_LLOYD:
        lloyd_round_trip(x, count, format.bits);
        break;
    case FORMAT_MXFP4:
        mxfp4_round_trip(x, count);
        break;
    case FORMAT_PLUGIN: {
#ifndef __CUDA_ARCH__
        uint8_t codes[HEAD_SIZE_MAX] = {0};
        format.plugin->decode(x, codes, plugin_encode(codes, x, count, format.plugin), count);
#endif
        break;
    }
    case FORMAT_FITTED:
        trellis_flip_signs(x, count, position);
        trellis_round_trip(x, count, format.bits);
        trellis_flip_signs(x, count, position);
        break;
    }
}

// Its own inverse.
SHARED_INLINE void format_rotate(float *x, int size, Format format) {
    if (format.rotated)
        hadamard_blocks(x, size, format_rotation(format, size));
}

// Between the two rotations, a format works on each vector or, if it spans tokens, on each channel.
SHARED_INLINE void vector_round_trip(float *x, int size, Format format, const float *scales, int64_t position) {
    for (int first = 0, group = format.group ? format.group : size; first < size; first += group)
        group_round_trip(x + first, group, format, scales, position);
}

SHARED_INLINE void channel_round_trip(float *x, int tokens, int stride, Format format) {
    minmax_round_trip(x, tokens, stride, format.bits);
}

// On the [tokens, size] vectors of one TokenGroup. `size` is a multiple of 8 and of the format's group, and `scales`
// has format_scale_count numbers.
SHARED_INLINE void format_round_trip(float *x, int tokens, int size, Format format, const float *scales,
                                     int64_t position, bool keys) {
    for (int token = 0; token < tokens; token++)
        format_rotate(x + token * size, size, format);
    if (format_spans_tokens(format, keys))
        for (int channel = 0; channel < size; channel++)
            channel_round_trip(x + channel, tokens, size, format);
    else
        for (int token = 0; token < tokens; token++)
            vector_round_trip(x + token * size, size, format, scales, position + token);
    for (int token = 0; token < tokens; token++)
        format_rotate(x + token * size, size, format);
}
