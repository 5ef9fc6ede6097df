// Every step is rounded to f32 where bitsandbytes rounds it, so that values near a boundary get the same code.
#include "model/nf4.h"

#include <glib.h>

#include "kernels/math/numbers.h"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

enum { BLOCK = 64, LEVELS = 16, SCALE_BLOCK = 256, SCALE_LEVELS = 256 };

static const float levels[LEVELS] = {
    -1,         -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1};

static float boundary_below(const float *sorted, int level) {
    return (sorted[level - 1] + sorted[level]) / 2;
}

// A NaN gives one. Compared as integers, so that the loop vectorizes.
static float largest_magnitude(const float *x, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++)
        largest = MAX(largest, (int32_t)float_to_bits(fabsf(x[i])));
    return float_from_bits(largest);
}

static float reciprocal(float largest) {
    return 1 / MAX(largest, 1e-38f);
}

// Edge `index` of `count` equal parts of 0.1 to 1, stepped from the nearer end as torch.linspace does.
static float edge(int index, int count) {
    double step = (1 - 0.1f) / (float)count;
    return (float)(index < (count + 1) / 2 ? 0.1f + step * index : 1 - step * (count - index));
}

// The dynamic 8-bit type: 0, 1, and with each sign the middles of 1, 2, 4, ... parts of seven decades.
static void fill_scale_levels(float sorted[SCALE_LEVELS]) {
    float *zero = sorted + SCALE_LEVELS / 2 - 1;
    *zero = 0;
    sorted[SCALE_LEVELS - 1] = 1;
    for (int decade = 0, count = 1; decade < 7; decade++, count *= 2)
        for (int part = 0; part < count; part++) {
            zero[count + part] = (float)pow(10, decade - 6) * ((edge(part, count) + edge(part + 1, count)) / 2);
            zero[-count - part] = -zero[count + part];
        }
}

static void round_scales(float *scales, int64_t count) {
    float sorted[SCALE_LEVELS];
    fill_scale_levels(sorted);
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += scales[i];
    float offset = (float)(sum / (double)count);
#pragma omp parallel for
    for (int64_t first = 0; first < count; first += SCALE_BLOCK) {
        float *x = scales + first;
        int size = (int)MIN(SCALE_BLOCK, count - first);
        for (int i = 0; i < size; i++)
            x[i] -= offset;
        float largest = largest_magnitude(x, size), factor = reciprocal(largest);
        for (int i = 0; i < size; i++) {
            int level = 0;
            for (int step = SCALE_LEVELS / 2; step; step /= 2)
                level += step * (x[i] * factor > boundary_below(sorted, level + step));
            x[i] = sorted[level] * largest + offset;
        }
    }
}

// Blocks run on from row to row. Gives the block's size; zeros follow a short one.
__attribute__((always_inline)) static inline int load_block(float x[BLOCK], Matrix in, int64_t block) {
    int size = (int)MIN(BLOCK, in.rows * in.cols - block * BLOCK);
    for (int i = 0; i < size; i++)
        x[i] = number_load(in.data, in.type, block * BLOCK + i);
    for (int i = size; i < BLOCK; i++)
        x[i] = 0;
    return size;
}

WIDEST_VECTORS static float block_scale(Matrix in, int64_t block) {
    float x[BLOCK];
    load_block(x, in, block);
    return largest_magnitude(x, BLOCK);
}

WIDEST_VECTORS static void round_block(Matrix out, Matrix in, int64_t block, const float *rounded_scales) {
    float x[BLOCK];
    int size = load_block(x, in, block);
    float largest = largest_magnitude(x, BLOCK), factor = reciprocal(largest);
    float scale = rounded_scales ? rounded_scales[block] : largest;
    for (int i = 0; i < BLOCK; i++) {
        float nearest = levels[0];
        for (int level = 1; level < LEVELS; level++)
            nearest = x[i] * factor > boundary_below(levels, level) ? levels[level] : nearest;
        x[i] = nearest * scale;
    }
    for (int i = 0; i < size; i++)
        number_store(out.data, out.type, block * BLOCK + i, x[i]);
}

void nf4_round_trip(Matrix out, Matrix in, bool nested) {
    int64_t blocks = divide_up(in.rows * in.cols, BLOCK);
    g_autofree float *scales = nested ? g_new0(float, blocks) : NULL;
    if (scales) {
#pragma omp parallel for
        for (int64_t block = 0; block < blocks; block++)
            scales[block] = block_scale(in, block);
        round_scales(scales, blocks);
    }
#pragma omp parallel for
    for (int64_t block = 0; block < blocks; block++)
        round_block(out, in, block, scales);
}
