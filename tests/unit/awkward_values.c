// Every quantizer, of the cache and of the weights, on zeros, constant rows, and tiny and huge values.
#include "cache/format_name.h"
#include "model/nf4.h"
#include "model/weight_codes.h"
#include "tests/unit/unit.h"

enum { ROWS = 8, SIZE_MAX_TRIED = 256, VALUES_MAX = ROWS * SIZE_MAX_TRIED };

typedef struct {
    char name[32];
    int bits, size;
    enum { CACHE, WEIGHTS, NF4 } kind;
    Format format;
    WeightType type;
    bool variant; // keys and not values, or nested scales
} Quantizer;

static void add_formats(GArray *all, const char *stem, int bits, const char *rotation) {
    static const int sizes[] = {32, 96, SIZE_MAX_TRIED};
    Quantizer own = {.kind = CACHE};
    g_autoptr(GString) name = g_string_new(stem);
    g_string_replace(g_string_append(name, rotation), "B", (char[]){(char)('0' + bits), '\0'}, 0);
    if ((bits > 1 && !strchr(stem, 'B')) || !format_parse(&own.format, name->str, NULL))
        return;
    g_strlcpy(own.name, name->str, sizeof own.name);
    own.bits = own.format.bits;
    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++) {
        own.size = sizes[i];
        own.variant = i != 1;
        g_array_append_val(all, own);
    }
}

static GArray *all;

static void list_quantizers(void) {
    const char *stems[] = {"ref",    "f16",       "bf16",      "e4m3",     "e5m2",   "fp8",       "mmB",  "qB_g32",
                           "sB_g16", "dB",        "intB_g32",  "midB_g32", "kiviB",  "qB_0",      "qB_1", "q4_0_refit",
                           "iq4_nl", "qB_1_head", "intB_head", "fp8_head", "lloydB", "mxfp4_g16", "fitB"};
    all = g_array_new(FALSE, FALSE, sizeof(Quantizer));
    for (size_t i = 0; i < G_N_ELEMENTS(stems); i++)
        for (int bits = 1; bits <= 8; bits++) {
            add_formats(all, stems[i], bits, "");
            add_formats(all, stems[i], bits, "_rot");
        }
    for (WeightType type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        Quantizer own = {.bits = weight_types[type].bits, .size = SIZE_MAX_TRIED, .kind = WEIGHTS, .type = type};
        g_strlcpy(own.name, weight_types[type].name, sizeof own.name);
        g_array_append_val(all, own);
    }
    for (int nested = 0; nested < 2; nested++)
        g_array_append_vals(all, &(Quantizer){"nf4", 4, SIZE_MAX_TRIED, NF4, .variant = nested}, 1);
}

#define EACH_QUANTIZER(own)                                                                                            \
    for (const Quantizer *(own) = (const Quantizer *)all->data; (own) < (const Quantizer *)all->data + all->len;       \
         (own)++)

// Norms over all rows.
typedef struct {
    double in, out, error;
} Trip;

static Trip round_trip(const Quantizer *own, const float *x) {
    static const float scales[SCALES_MAX] = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15, 16,
                                             17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32};
    float y[VALUES_MAX];
    uint8_t bytes[sizeof y];
    Matrix rows = matrix_dense(memcpy(y, x, sizeof y), TYPE_F32, ROWS, own->size);
    if (own->kind == CACHE) {
        format_round_trip(y, ROWS, own->size, own->format, scales, 5, own->variant);
    } else if (own->kind == WEIGHTS) {
        weight_codes_encode(bytes, own->type, rows);
        weight_codes_decode(rows, (WeightCodes){bytes, own->type});
    } else {
        nf4_round_trip(rows, rows, own->variant);
    }
    Trip trip = {0};
    for (int i = 0; i < ROWS * own->size; i++)
        trip = (Trip){hypot(trip.in, x[i]), hypot(trip.out, y[i]), hypot(trip.error, (double)y[i] - x[i])};
    return trip;
}

// A NaN fails too.
static int misses(const Quantizer *own, double found, double most, double size) {
    if (found <= most)
        return 0;
    print_error("%s on %d values of size %g: %g is over %g\n", own->name, own->size, size, found, most);
    return 1;
}

static float *fill(float *x, float value) {
    for (int i = 0; i < VALUES_MAX; i++)
        x[i] = value;
    return x;
}

typedef enum { CONSTANT, NORMAL, ONE_SIDED, SPARSE, ALL_EXPONENTS, SHAPE_COUNT } Shape;

static float *draw(float *x, Shape shape, float size) {
    for (int i = 0; i < VALUES_MAX; i++)
        x[i] = size * (shape == CONSTANT    ? -1
                       : shape == ONE_SIDED ? 1 + next_normal() / 1000
                       : shape == SPARSE    ? (float)(next_uniform() < 0.02)
                       : shape == NORMAL    ? next_normal() / 4
                                            : ldexpf(next_normal() / 4, -(int)(150 * next_uniform())));
    return x;
}

TEST(every_kind_of_format_is_tried) {
    uint64_t kinds = 1ULL << FORMAT_PLUGIN;
    EACH_QUANTIZER(own)
        kinds |= 1ULL << own->format.kind;
    assert_int_equal(kinds, (2ULL << FORMAT_FITTED) - 1);
}

TEST(zeros_stay_zeros) {
    float x[VALUES_MAX];
    int missed = 0;
    EACH_QUANTIZER(own)
        missed += misses(own, round_trip(own, fill(x, 0)).out + round_trip(own, fill(x, -0.0f)).out, 0, 0);
    assert_int_equal(missed, 0);
}

// The constants are exact in every float type. A rotation turns such a row into a single spike, which vLLM's
// int4 turns back into a constant and then loses.
TEST(constant_rows_come_back_within_a_step) {
    const float constants[] = {1, -3.5f, 12};
    float x[VALUES_MAX];
    int missed = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(constants); i++)
        EACH_QUANTIZER(own) {
            Trip trip = round_trip(own, fill(x, constants[i]));
            double step = pow(2, 1 - own->bits),
                   share = own->format.rotated ? fmax(sqrt(own->size) * step, 1) : 1.5 * step;
            missed += misses(own, trip.error, share * trip.in, constants[i]);
        }
    assert_int_equal(missed, 0);
}

// Below a format's range, values may be lost, but they must not grow beyond f16's smallest step.
TEST(tiny_values_stay_tiny) {
    const float sizes[] = {FLT_TRUE_MIN, 1e-42f, FLT_MIN, 1e-30f, 1e-19f, 1e-10f};
    float x[VALUES_MAX];
    int missed = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
        for (Shape shape = 0; shape < SHAPE_COUNT; shape++) {
            draw(x, shape, sizes[i]);
            EACH_QUANTIZER(own)
                missed += misses(own, round_trip(own, x).out, 0x1p-24, sizes[i]);
        }
    assert_int_equal(missed, 0);
}

// Above its range, a cache format saturates. The weights' types are ggml's and bitsandbytes', whose f16 may overflow.
TEST(huge_values_stay_finite_and_do_not_grow) {
    const float sizes[] = {3e4f, 7e4f, 1e7f, 1e13f, 1e19f, 1e30f};
    float x[VALUES_MAX];
    int missed = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
        for (Shape shape = 0; shape < SHAPE_COUNT; shape++) {
            draw(x, shape, sizes[i]);
            EACH_QUANTIZER(own) {
                Trip trip = round_trip(own, x);
                if (own->kind != WEIGHTS || i == 0)
                    missed += misses(own, trip.out, sqrt(own->size) * trip.in, sizes[i]);
            }
        }
    assert_int_equal(missed, 0);
}

int main(void) {
    list_quantizers();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_format_is_tried), cmocka_unit_test(zeros_stay_zeros),
        cmocka_unit_test(constant_rows_come_back_within_a_step), cmocka_unit_test(tiny_values_stay_tiny),
        cmocka_unit_test(huge_values_stay_finite_and_do_not_grow)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
