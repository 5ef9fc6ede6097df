// The definition of every cache format: what a head's vector becomes when it is stored and read back, and its size.
#pragma once

#include <stdbool.h>

#include "kernels/math/hadamard.h"
#include "kernels/math/scale_search.h"
#include "kernels/math/trellis.h"

enum { HEAD_SIZE_MAX = 256, SCALES_MAX = 32 };

typedef enum {
    FORMAT_EXACT,
    FORMAT_F16,
    FORMAT_BF16,
    FORMAT_MINMAX,
    FORMAT_ABSMAX,
    FORMAT_SEARCHED,
    FORMAT_DICTIONARY,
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
} Format;

// The values that turn together: the largest power of two that divides the size, within the limit. 0 if none do.
SHARED_INLINE int format_rotation(Format format, int size) {
    int block = format.rotated ? size & -size : 0;
    return format.rotation_limit && format.rotation_limit < block ? format.rotation_limit : block;
}

// The numbers that the format needs fitted for each layer and side, up to SCALES_MAX: a dictionary's magnitudes.
SHARED_INLINE int format_scale_count(Format format) {
    return format.kind == FORMAT_DICTIONARY ? 1 << (format.index_bits - 1) : 0;
}

// What a group holds beside its codes.
SHARED_INLINE int format_group_bits(Format format) {
    switch (format.kind) {
    case FORMAT_EXACT:
    case FORMAT_F16:
    case FORMAT_BF16:
        return 0;
    case FORMAT_DICTIONARY:
        return format.index_bits;
    case FORMAT_ABSMAX:
    case FORMAT_SEARCHED:
    case FORMAT_FITTED:
        return 16;
    case FORMAT_MINMAX:
        return 32;
    }
    return 0;
}

SHARED_INLINE int format_vector_bits(Format format, int size) {
    return format.bits * size + (format.group ? size / format.group : 1) * format_group_bits(format);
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
    case FORMAT_MINMAX:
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

// `size` is a multiple of 8 and of the format's group. `scales` has format_scale_count numbers.
SHARED_INLINE void format_round_trip(float *x, int size, Format format, const float *scales, int64_t position) {
    format_rotate(x, size, format);
    for (int first = 0, group = format.group ? format.group : size; first < size; first += group)
        group_round_trip(x + first, group, format, scales, position);
    format_rotate(x, size, format);
}
