// The searches try ggml's candidates and round as it does, so that a result here holds for llama-quantize's files too.
// That fixes the order of every sum. So the groups of a block are searched side by side, one in each vector lane.
#include "model/super_blocks.h"

#include "kernels/math/even_codes.h"

#define FOR_GROUPS(count)                                                                                              \
    LOOP_IN_REGISTERS                                                                                                  \
    for (int g = 0; g < (count); g++)

static const float NEGLIGIBLE = 1e-15f;

static float code_of(float scaled, float lowest, float highest) {
    return clamp(round_to_even(scaled), lowest, highest);
}

// The inverse of a denormal scale is infinite, and its product with 0 is a NaN, which no integer holds.
static int stored_code(float scaled, float lowest, float highest) {
    return (int)code_of(isnan(scaled) ? 0 : scaled, lowest, highest);
}

// Q4_K and Q5_K. A value is its group's step times its code, less the group's drop. The block holds two f16 units,
// each group's step and drop as six-bit counts of those, any fifth bits, and the nibbles.
enum { GROUPS = 8, GROUP = SUPER_BLOCK / GROUPS, COUNT_MAX = 63, COUNTS_AT = 4, CODES_AT = 16 };

typedef struct {
    float x[GROUP][GROUPS], weights[GROUP][GROUPS];
    float weight_sum[GROUPS], weighted_x[GROUPS], high[GROUPS];
} Lanes;

typedef struct {
    float step[GROUPS], low[GROUPS], error[GROUPS];
} Line;

// A value counts by its magnitude plus its group's root mean square. Gives each group's lowest level, at most 0.
static void fill_lanes(Lanes *lanes, float low[GROUPS], const float *x) {
    float squares[GROUPS] = {0};
    FOR_GROUPS(GROUPS) {
        low[g] = lanes->weight_sum[g] = lanes->weighted_x[g] = 0;
        lanes->high[g] = x[g * GROUP];
        for (int i = 0; i < GROUP; i++)
            lanes->x[i][g] = x[g * GROUP + i];
    }
    for (int i = 0; i < GROUP; i++)
        FOR_GROUPS(GROUPS) {
            float value = lanes->x[i][g];
            squares[g] += value * value;
            low[g] = value < low[g] ? value : low[g];
            lanes->high[g] = at_least(lanes->high[g], value);
        }
    for (int i = 0; i < GROUP; i++)
        FOR_GROUPS(GROUPS) {
            float weight = lanes->weights[i][g] = sqrtf(squares[g] / GROUP) + fabsf(lanes->x[i][g]);
            lanes->weight_sum[g] += weight;
            lanes->weighted_x[g] += weight * lanes->x[i][g];
        }
}

// Stretches the range from `low` up over `span` codes. The line through those codes is the plain one, or with `refit`
// that of least weighted squares which does not start above 0. Its error is NaN if there is none.
static Line try_span(const Lanes *lanes, const float low[GROUPS], float span, float top, bool refit) {
    float codes[GROUP][GROUPS], inverse[GROUPS], sum[GROUPS] = {0}, squares[GROUPS] = {0}, overlap[GROUPS] = {0};
    FOR_GROUPS(GROUPS)
    inverse[g] = span / (lanes->high[g] - low[g]);
    for (int i = 0; i < GROUP; i++)
        FOR_GROUPS(GROUPS) {
            float code = codes[i][g] = code_of(inverse[g] * (lanes->x[i][g] - low[g]), 0, top);
            float weighted = lanes->weights[i][g] * code;
            sum[g] += weighted;
            squares[g] += weighted * code;
            overlap[g] += weighted * lanes->x[i][g];
        }
    Line line;
    FOR_GROUPS(GROUPS) {
        float determinant = lanes->weight_sum[g] * squares[g] - sum[g] * sum[g];
        float step = (lanes->weight_sum[g] * overlap[g] - lanes->weighted_x[g] * sum[g]) / determinant;
        float start = (squares[g] * lanes->weighted_x[g] - sum[g] * overlap[g]) / determinant;
        line.step[g] = !refit ? 1 / inverse[g] : start > 0 ? overlap[g] / squares[g] : step;
        line.low[g] = !refit ? low[g] : start > 0 ? 0 : start;
        line.error[g] = !refit || determinant > 0 ? 0 : NAN;
    }
    for (int i = 0; i < GROUP; i++)
        FOR_GROUPS(GROUPS) {
            float miss = line.step[g] * codes[i][g] + line.low[g] - lanes->x[i][g];
            line.error[g] += lanes->weights[i][g] * (miss * miss);
        }
    return line;
}

// Each trial starts from the best line's lowest level so far.
static Line search_lines(const float *x, int bits) {
    float top = (float)((1 << bits) - 1), first = bits == 4 ? -1 : -0.5f, low[GROUPS];
    Lanes lanes;
    fill_lanes(&lanes, low, x);
    Line best = try_span(&lanes, low, top, top, false);
    for (int trial = 0; trial <= (bits == 4 ? 20 : 15); trial++) {
        Line line = try_span(&lanes, best.low, first + 0.1f * (float)trial + top, top, true);
        FOR_GROUPS(GROUPS) {
            bool wins = line.error[g] < best.error[g];
            best.step[g] = wins ? line.step[g] : best.step[g];
            best.low[g] = wins ? line.low[g] : best.low[g];
            best.error[g] = wins ? line.error[g] : best.error[g];
        }
    }
    return best;
}

// `side` is 0 for the steps and 1 for the drops. The first four counts of each have a byte, and the others are spread
// over those bytes' top two bits and a nibble of the last four bytes.
static void store_counts(uint8_t *bytes, int side, const float values[GROUPS], float sign) {
    float largest = 0;
    FOR_GROUPS(GROUPS)
    largest = at_least(largest, sign * values[g]);
    float inverse = largest > 0 ? COUNT_MAX / largest : 0;
    half_store(bytes + 2 * side, largest / COUNT_MAX);
    for (int g = 0; g < GROUPS / 2; g++) {
        int early = stored_code(inverse * sign * values[g], 0, COUNT_MAX);
        int late = stored_code(inverse * sign * values[g + GROUPS / 2], 0, COUNT_MAX);
        bytes[COUNTS_AT + 4 * side + g] = (uint8_t)(early | late >> 4 << 6);
        bytes[COUNTS_AT + 8 + g] |= (late & 15) << 4 * side;
    }
}

static float load_counted(const uint8_t *bytes, int side, int group) {
    const uint8_t *counts = bytes + COUNTS_AT + group % 4;
    int count = group < GROUPS / 2 ? counts[4 * side] & 63 : (counts[8] >> 4 * side & 15) | counts[4 * side] >> 6 << 4;
    return half_load(bytes + 2 * side) * (float)count;
}

// Two groups in a row share their bytes, and each group has one bit of the fifth bits' bytes.
static size_t nibbles_at(int group, int bits) {
    return CODES_AT + (bits - 4 + group / 2) * GROUP;
}

static void encode_dropped(uint8_t *bytes, const float *x, int bits) {
    Line line = search_lines(x, bits);
    memset(bytes, 0, nibbles_at(GROUPS, bits));
    store_counts(bytes, 0, line.step, 1);
    store_counts(bytes, 1, line.low, -1);
    for (int g = 0; g < GROUPS; g++, x += GROUP) {
        float step = load_counted(bytes, 0, g), drop = load_counted(bytes, 1, g);
        uint8_t codes[GROUP], *nibbles = bytes + nibbles_at(g, bits);
        for (int i = 0; i < GROUP; i++)
            codes[i] = (uint8_t)(step > 0 ? stored_code((x[i] + drop) / step, 0, (float)((1 << bits) - 1)) : 0);
        for (int i = 0; i < GROUP; i++)
            nibbles[i] |= (codes[i] & 15) << 4 * (g % 2);
        for (int i = 0; bits == 5 && i < GROUP; i++)
            bytes[CODES_AT + i] |= codes[i] >> 4 << g;
    }
}

static void decode_dropped(float *restrict x, const uint8_t *bytes, int bits) {
    for (int g = 0; g < GROUPS; g++, x += GROUP) {
        float step = load_counted(bytes, 0, g), drop = load_counted(bytes, 1, g);
        const uint8_t *nibbles = bytes + nibbles_at(g, bits);
        for (int i = 0; i < GROUP; i++)
            x[i] =
                step * (float)((nibbles[i] >> 4 * (g % 2) & 15) | (bytes[CODES_AT + i] >> g & (bits - 4)) << 4) - drop;
    }
}

// Q6_K. A value is its group's step times a signed code. The block holds the nibbles, the top two bits, each step as
// a signed byte's count of a unit, and that f16 unit.
enum { SIGNED_GROUPS = 16, SIGNED_GROUP = SUPER_BLOCK / SIGNED_GROUPS, MIDDLE = 32 };
enum { TOP_BITS_AT = SUPER_BLOCK / 2, STEPS_AT = TOP_BITS_AT + SUPER_BLOCK / 4, UNIT_AT = STEPS_AT + SIGNED_GROUPS };

// A value counts by its square. The extreme goes to the lowest code first, and then up to 0.9 codes to either side.
static void search_steps(float steps[SIGNED_GROUPS], const float *x) {
    enum { REACH = 9 };
    float lanes[SIGNED_GROUP][SIGNED_GROUPS], extreme[SIGNED_GROUPS], gain[SIGNED_GROUPS];
    FOR_GROUPS(SIGNED_GROUPS) {
        extreme[g] = signed_extreme(x + g * SIGNED_GROUP, SIGNED_GROUP);
        steps[g] = gain[g] = 0;
        for (int i = 0; i < SIGNED_GROUP; i++)
            lanes[i][g] = x[g * SIGNED_GROUP + i];
    }
    for (int trial = 0; trial <= 2 * REACH; trial++) {
        int shift = trial == 0 ? 0 : trial - REACH - (trial <= REACH);
        float inverse[SIGNED_GROUPS], overlap[SIGNED_GROUPS] = {0}, squares[SIGNED_GROUPS] = {0};
        FOR_GROUPS(SIGNED_GROUPS)
        inverse[g] = fabsf(extreme[g]) < NEGLIGIBLE ? 0 : -(MIDDLE + 0.1f * (float)shift) / extreme[g];
        for (int i = 0; i < SIGNED_GROUP; i++)
            FOR_GROUPS(SIGNED_GROUPS) {
                float value = lanes[i][g], code = code_of(inverse[g] * value, -MIDDLE, MIDDLE - 1);
                overlap[g] += value * value * value * code;
                squares[g] += value * value * code * code;
            }
        FOR_GROUPS(SIGNED_GROUPS) {
            bool wins = (squares[g] > 0) & ((trial == 0) | (overlap[g] * overlap[g] > gain[g] * squares[g]));
            steps[g] = wins ? overlap[g] / squares[g] : steps[g];
            gain[g] = wins ? steps[g] * overlap[g] : gain[g];
        }
    }
}

// Each half of the block is four runs of 32 values. A nibbles' byte serves runs two apart, and a top bits' byte all.
typedef struct {
    int nibbles_at, nibble_shift, top_at, top_shift;
} Place;

static Place place_of(int group) {
    int half = group / 8, run = group % 8 / 2, within = group % 2 * SIGNED_GROUP;
    return (Place){64 * half + 32 * (run % 2) + within, 4 * (run / 2), TOP_BITS_AT + 32 * half + within, 2 * run};
}

static float load_step(const uint8_t *bytes, int group) {
    return half_load(bytes + UNIT_AT) * (float)(int8_t)bytes[STEPS_AT + group];
}

static void encode_signed(uint8_t *bytes, const float *x) {
    float steps[SIGNED_GROUPS];
    search_steps(steps, x);
    memset(bytes, 0, UNIT_AT + 2);
    float extreme = signed_extreme(steps, SIGNED_GROUPS), inverse = INT8_MIN / extreme;
    if (fabsf(extreme) < NEGLIGIBLE)
        return;
    half_store(bytes + UNIT_AT, 1 / inverse);
    for (int g = 0; g < SIGNED_GROUPS; g++, x += SIGNED_GROUP) {
        bytes[STEPS_AT + g] = (uint8_t)stored_code(inverse * steps[g], INT8_MIN, INT8_MAX);
        float step = load_step(bytes, g);
        Place place = place_of(g);
        uint8_t codes[SIGNED_GROUP];
        for (int i = 0; i < SIGNED_GROUP; i++)
            codes[i] = (uint8_t)(step != 0 ? stored_code(x[i] / step, -MIDDLE, MIDDLE - 1) + MIDDLE : 0);
        for (int i = 0; i < SIGNED_GROUP; i++) {
            bytes[place.nibbles_at + i] |= (codes[i] & 15) << place.nibble_shift;
            bytes[place.top_at + i] |= codes[i] >> 4 << place.top_shift;
        }
    }
}

static void decode_signed(float *restrict x, const uint8_t *bytes) {
    for (int g = 0; g < SIGNED_GROUPS; g++, x += SIGNED_GROUP) {
        float step = load_step(bytes, g);
        Place place = place_of(g);
        for (int i = 0; i < SIGNED_GROUP; i++) {
            int low = bytes[place.nibbles_at + i] >> place.nibble_shift & 15;
            x[i] = step * (float)((low | (bytes[place.top_at + i] >> place.top_shift & 3) << 4) - MIDDLE);
        }
    }
}

ALSO_FOR_AVX2 void super_block_encode(uint8_t *bytes, const float x[SUPER_BLOCK], int bits) {
    if (bits == 6)
        encode_signed(bytes, x);
    else
        encode_dropped(bytes, x, bits);
}

void super_block_decode(float x[SUPER_BLOCK], const uint8_t *bytes, int bits) {
    if (bits == 6)
        decode_signed(x, bytes);
    else
        decode_dropped(x, bytes, bits);
}
