#include "model/weight_codes.h"

#include <glib.h>

#include "kernels/math/ggml_codes.h"
#include "model/super_blocks.h"

enum { BLOCK = 32, HALF_BLOCK = BLOCK / 2, RUN = SUPER_BLOCK, RUNS_A_TURN = 128 };

const WeightTypeInfo weight_types[WEIGHT_TYPE_COUNT] = {
    [WEIGHT_F32] = {"F32", 0, 1, 4, 32},
    [WEIGHT_F16] = {"F16", 1, 1, 2, 16},
    [WEIGHT_BF16] = {"BF16", 30, 1, 2, 16},
    [WEIGHT_Q8_0] = {"Q8_0", 8, BLOCK, 34, 8},
    [WEIGHT_Q4_0] = {"Q4_0", 2, BLOCK, 18, 4},
    [WEIGHT_Q5_0] = {"Q5_0", 6, BLOCK, 22, 5},
    [WEIGHT_Q5_1] = {"Q5_1", 7, BLOCK, 24, 5},
    [WEIGHT_Q4_K] = {"Q4_K", 12, SUPER_BLOCK, 144, 4},
    [WEIGHT_Q5_K] = {"Q5_K", 13, SUPER_BLOCK, 176, 5},
    [WEIGHT_Q6_K] = {"Q6_K", 14, SUPER_BLOCK, 210, 6},
    [WEIGHT_INT4] = {"int4_g32", -1, BLOCK, 20, 4},
};

// A word of all fifth bits, if there are any; then value i and value i + 16 share a byte.
static void store_narrow(uint8_t *bytes, const float *levels, float lowest, int bits) {
    uint8_t codes[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        codes[i] = (uint8_t)(levels[i] - lowest);
    for (int byte = 0; bits == 5 && byte < BLOCK / 8; byte++, bytes++) {
        *bytes = 0;
        for (int bit = 0; bit < 8; bit++)
            *bytes |= (codes[8 * byte + bit] >> 4) << bit;
    }
    for (int i = 0; i < HALF_BLOCK; i++)
        bytes[i] = (uint8_t)((codes[i] & 15) | codes[i + HALF_BLOCK] << 4);
}

static void load_narrow(float *x, const uint8_t *bytes, int bits, float step, float low) {
    const uint8_t *nibbles = bytes + (bits == 5 ? BLOCK / 8 : 0);
    uint8_t codes[BLOCK];
    for (int i = 0; i < HALF_BLOCK; i++) {
        codes[i] = nibbles[i] & 15;
        codes[i + HALF_BLOCK] = nibbles[i] >> 4;
    }
    for (int i = 0; bits == 5 && i < BLOCK; i++)
        codes[i] |= (bytes[i / 8] >> i % 8 & 1) << 4;
    for (int i = 0; i < BLOCK; i++)
        x[i] = (float)codes[i] * step + low;
}

// As the cache's encoders do, it turns values into levels, and gives the block's header.
static uint32_t int4_encode(float *x) {
    float scale = at_least(largest_magnitude(x, BLOCK) / 7, 1e-8f);
    for (int i = 0; i < BLOCK; i++)
        x[i] = round_to_even(x[i] / scale + 8) - 8;
    return float_to_bits(scale);
}

static size_t header_bytes(WeightType type) {
    return weight_types[type].block_bytes - weight_types[type].bits * BLOCK / 8;
}

static void encode_block(uint8_t *bytes, float *x, WeightType type) {
    int bits = weight_types[type].bits;
    if (weight_types[type].block_values == SUPER_BLOCK) {
        super_block_encode(bytes, x, bits);
        return;
    }
    uint32_t header = type == WEIGHT_Q8_0   ? ggml_q8_encode(x, BLOCK)
                      : type == WEIGHT_Q5_1 ? ggml_offset_encode(x, BLOCK, bits)
                      : type == WEIGHT_INT4 ? int4_encode(x)
                                            : ggml_signed_encode(x, BLOCK, bits);
    memcpy(bytes, &header, sizeof header); // the codes overwrite what is too much
    bytes += header_bytes(type);
    if (bits == 8)
        for (int i = 0; i < BLOCK; i++)
            bytes[i] = (uint8_t)(int)x[i];
    else
        store_narrow(bytes, x, type == WEIGHT_Q5_1 ? 0 : lowest_code(bits), bits);
}

static void decode_block(float *x, const uint8_t *bytes, WeightType type) {
    int bits = weight_types[type].bits;
    float scale = type == WEIGHT_INT4 ? number_load(bytes, TYPE_F32, 0) : half_load(bytes);
    if (type == WEIGHT_Q8_0)
        for (int i = 0; i < BLOCK; i++)
            x[i] = (float)(int8_t)bytes[2 + i] * scale;
    else if (type == WEIGHT_Q5_1)
        load_narrow(x, bytes + header_bytes(type), bits, scale, half_load(bytes + 2));
    else if (weight_types[type].block_values == SUPER_BLOCK)
        super_block_decode(x, bytes, bits);
    else {
        load_narrow(x, bytes + header_bytes(type), bits, 1, lowest_code(bits));
        for (int i = 0; i < BLOCK; i++)
            x[i] *= scale;
    }
}

static NumberType number_type(WeightType type) {
    return type == WEIGHT_F32 ? TYPE_F32 : type == WEIGHT_F16 ? TYPE_F16 : TYPE_BF16;
}

static void widen(float *x, const void *from, NumberType type, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        x[i] = number_load(from, type, i);
}

static void narrow(void *to, NumberType type, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        number_store(to, type, i, x[i]);
}

ALSO_FOR_AVX2 static void encode_run(uint8_t *bytes, WeightType type, const void *from, NumberType from_type,
                                     int64_t count) {
    int block = weight_types[type].block_values;
    float x[RUN] = {0};
    widen(x, from, from_type, count);
    if (block == 1)
        narrow(bytes, number_type(type), x, count);
    for (int64_t i = 0; block > 1 && i < count; i += block, bytes += weight_types[type].block_bytes)
        encode_block(bytes, x + i, type);
}

ALSO_FOR_AVX2 static void decode_run(void *to, NumberType to_type, const uint8_t *bytes, WeightType type,
                                     int64_t count) {
    int block = weight_types[type].block_values;
    float x[RUN] = {0};
    if (block == 1)
        widen(x, bytes, number_type(type), count);
    for (int64_t i = 0; block > 1 && i < count; i += block, bytes += weight_types[type].block_bytes)
        decode_block(x + i, bytes, type);
    narrow(to, to_type, x, count);
}

void weight_codes_encode(uint8_t *bytes, WeightType type, Matrix in) {
    int64_t values = in.rows * in.cols;
#pragma omp parallel for schedule(dynamic, RUNS_A_TURN) if (values > RUN * RUNS_A_TURN)
    for (int64_t first = 0; first < values; first += RUN)
        encode_run(bytes + weight_codes_bytes(type, first), type, matrix_at(in, 0, first), in.type,
                   MIN(RUN, values - first));
}

void weight_codes_decode(Matrix out, WeightCodes codes) {
    int64_t values = out.rows * out.cols;
#pragma omp parallel for schedule(dynamic, RUNS_A_TURN) if (values > RUN * RUNS_A_TURN)
    for (int64_t first = 0; first < values; first += RUN)
        decode_run(matrix_at(out, 0, first), out.type, codes.bytes + weight_codes_bytes(codes.type, first), codes.type,
                   MIN(RUN, values - first));
}
