// The definition of every cache format. A head's vector enters the format's basis, and each group of its values is
// encoded as levels and a header. The simulated round trip decodes those at once; record.h first packs them as bits.
#pragma once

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
    return format.kind == FORMAT_DICTIONARY ? (1 << format.index_bits) / 2 : format.kind == FORMAT_SCALED_E4M3;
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

// How sinks and the recent window hold a cell of this format.
SHARED_INLINE Format format_spared(Format format) {
    Format half = {FORMAT_F16, 16, 0, 0, 0, false, false, NULL};
    return format.kind == FORMAT_EXACT ? format : half;
}

SHARED_INLINE int format_group_size(Format format, int size) {
    return format.group ? format.group : size;
}

// Turns values into levels, and gives the header: format_group_bits of it.
SHARED_INLINE uint32_t group_encode(float *x, int count, Format format, const float *scales, int64_t position) {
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
        e4m3_encode(x, count, format.kind == FORMAT_E4M3 ? 1 : scales[0]);
        break;
    case FORMAT_E5M2:
        for (int i = 0; i < count; i++)
            x[i] = e5m2_round(x[i]);
        break;
    case FORMAT_MINMAX:
    case FORMAT_KIVI:
        return minmax_encode(x, count, 1, format.bits);
    case FORMAT_ABSMAX:
        return f16_from_float(signed_encode(x, count, format.bits, absmax_scale(x, count, format.bits)));
    case FORMAT_SEARCHED:
        return f16_from_float(signed_encode(x, count, format.bits, searched_scale(x, count, format.bits)));
    case FORMAT_DICTIONARY:
        return dictionary_encode(x, count, format.bits, scales, format_scale_count(format));
    case FORMAT_SYMMETRIC:
        return float_to_bits(signed_encode(x, count, format.bits, symmetric_scale(x, count, format.bits)));
    case FORMAT_MIDPOINT:
        return midpoint_encode(x, count, format.bits);
    case FORMAT_GGML_SIGNED:
        return ggml_signed_encode(x, count, format.bits);
    case FORMAT_GGML_REFITTED:
    case FORMAT_GGML_IQ4:
        return ggml_refitted_encode(x, count, format.kind == FORMAT_GGML_REFITTED);
    case FORMAT_GGML_OFFSET:
        return ggml_offset_encode(x, count, format.bits);
    case FORMAT_GGML_Q8:
        return ggml_q8_encode(x, count);
    case FORMAT_VLLM_INT8:
        return vllm_int8_encode(x, count);
    case FORMAT_VLLM_FP8:
        return vllm_fp8_encode(x, count);
    case FORMAT_VLLM_INT4:
        return vllm_int4_encode(x, count);
    case FORMAT_LLOYD:
        return lloyd_encode(x, count, format.bits);
    case FORMAT_MXFP4:
        return mxfp4_encode(x, count);
    case FORMAT_PLUGIN:
        return plugin_encode(x, count, format.plugin);
    case FORMAT_FITTED: {
        trellis_flip_signs(x, count, position);
        uint32_t header = trellis_encode(x, count, format.bits);
        trellis_flip_signs(x, count, position);
        return header;
    }
    }
    return 0;
}

SHARED_INLINE LevelScaling group_scaling(uint32_t header, Format format, const float *scales) {
    switch (format.kind) {
    case FORMAT_EXACT:
    case FORMAT_F16:
    case FORMAT_BF16:
    case FORMAT_E4M3:
    case FORMAT_E5M2:
    case FORMAT_PLUGIN:
        break;
    case FORMAT_SCALED_E4M3:
        return scaling_by(scales[0]);
    case FORMAT_MINMAX:
    case FORMAT_KIVI:
        return minmax_scaling(header, format.bits);
    case FORMAT_ABSMAX:
    case FORMAT_SEARCHED:
    case FORMAT_GGML_SIGNED:
    case FORMAT_GGML_REFITTED:
    case FORMAT_GGML_Q8:
    case FORMAT_GGML_IQ4:
    case FORMAT_LLOYD:
    case FORMAT_FITTED:
        return scaling_by(f16_to_float((uint16_t)header));
    case FORMAT_DICTIONARY:
        return scaling_by(dictionary_scale(header, scales));
    case FORMAT_SYMMETRIC:
    case FORMAT_VLLM_INT8:
    case FORMAT_VLLM_FP8:
        return scaling_by(float_from_bits(header));
    case FORMAT_MIDPOINT:
        return scaling_by(f16_to_float((uint16_t)header) / -lowest_code(format.bits));
    case FORMAT_GGML_OFFSET:
        return ggml_offset_scaling(header);
    case FORMAT_VLLM_INT4:
        return vllm_int4_scaling(header);
    case FORMAT_MXFP4:
        return scaling_by(mxfp4_scale(header));
    }
    return scaling_by(1);
}

// Turns levels into the values that are read.
SHARED_INLINE void group_decode(float *x, int count, uint32_t header, Format format, const float *scales) {
    if (format.kind == FORMAT_PLUGIN) {
        plugin_decode(x, count, header, format.plugin);
        return;
    }
    if (!format_group_bits(format) && !format_scale_count(format))
        return;
    LevelScaling scaling = group_scaling(header, format, scales);
    if (format.kind == FORMAT_LLOYD)
        scaling.scale /= length_of(x, count);
    for (int i = 0; i < count; i++)
        x[i] = scaling_apply(scaling, x[i]);
}

// Into the basis that the format's codes are in, and back.
SHARED_INLINE void format_enter(float *x, int size, Format format) {
    if (format.rotated)
        hadamard_blocks(x, size, format_rotation(format, size));
    if (format.kind == FORMAT_VLLM_INT4) {
        vllm_flip_signs(x, size, vllm_int4_gain(size));
        hadamard_rotate(x, size);
    }
}

SHARED_INLINE void format_leave(float *x, int size, Format format) {
    if (format.kind == FORMAT_VLLM_INT4) {
        hadamard_rotate(x, size);
        vllm_flip_signs(x, size, 1 / vllm_int4_gain(size));
    }
    if (format.rotated)
        hadamard_blocks(x, size, format_rotation(format, size));
}

// Afterwards a query has the same dot product with a key in that basis as it had with the key itself.
SHARED_INLINE void format_enter_query(float *x, int size, Format format) {
    format_enter(x, size, format);
    for (int i = 0; format.kind == FORMAT_VLLM_INT4 && i < size; i++)
        x[i] /= vllm_int4_gain(size) * vllm_int4_gain(size);
}

// What is left of a vector that has waited in the recent window.
SHARED_INLINE void format_wait(float *x, int size, Format format) {
    for (int i = 0; format_spared(format).kind == FORMAT_F16 && i < size; i++)
        x[i] = f16_round_saturating(x[i]);
}

// In its basis, a format works on each vector or, if it spans tokens, on each channel.
SHARED_INLINE void vector_round_trip(float *x, int size, Format format, const float *scales, int64_t position) {
    for (int first = 0, group = format_group_size(format, size); first < size; first += group)
        group_decode(x + first, group, group_encode(x + first, group, format, scales, position), format, scales);
}

SHARED_INLINE void channel_round_trip(float *x, int tokens, int stride, Format format) {
    LevelScaling scaling = minmax_scaling(minmax_encode(x, tokens, stride, format.bits), format.bits);
    for (int i = 0; i < tokens * stride; i += stride)
        x[i] = scaling_apply(scaling, x[i]);
}

// On the [tokens, size] vectors of one TokenGroup. `size` is a multiple of 8 and of the format's group, and `scales`
// has format_scale_count numbers.
SHARED_INLINE void format_round_trip(float *x, int tokens, int size, Format format, const float *scales,
                                     int64_t position, bool keys) {
    for (int token = 0; token < tokens; token++)
        format_enter(x + token * size, size, format);
    if (format_spans_tokens(format, keys))
        for (int channel = 0; channel < size; channel++)
            channel_round_trip(x + channel, tokens, size, format);
    else
        for (int token = 0; token < tokens; token++)
            vector_round_trip(x + token * size, size, format, scales, position + token);
    for (int token = 0; token < tokens; token++)
        format_leave(x + token * size, size, format);
}
