#include "commands/size_measured.h"

#include "base/random.h"
#include "cache/packed.h"
#include "kernels/cpu/cpu.h"

#define PACKING_FORMAT "int4_g64"

// 1024 x 1024 values, as the keys and values of one layer.
enum { GROUP = 64, HEADS = 16, WIDTH = HEADS * GROUP, TOKENS = 512, VALUES = SIDE_COUNT * TOKENS * WIDTH };

// Of f32, in an error of half a scale.
static const double ROUNDING = 1e-6;

static void fill_normal(float *values, uint64_t seed) {
    for (int i = 0; i < VALUES; i += 2) {
        float radius = sqrtf(-2 * logf((float)random_uniform(random_key(seed, i))));
        float angle = (float)(2 * M_PI * random_uniform(random_key(seed, i + 1)));
        values[i] = radius * cosf(angle);
        values[i + 1] = radius * sinf(angle);
    }
}

static Matrix side_of(float *values, Side side) {
    return matrix_dense(values + side * TOKENS * WIDTH, TYPE_F32, TOKENS, WIDTH);
}

static json_t *measure_packing(Device *device, uint64_t seed, GError **error) {
    ModelConfig config = {.heads = HEADS, .kv_heads = HEADS, .head_size = GROUP, .rotary.size = 2};
    config_add_layer(&config, true, 0);
    Format format;
    format_parse(&format, PACKING_FORMAT, NULL);
    g_autoptr(Arm) arm = arm_uniform(PACKING_FORMAT, &config, format, format);
    g_autoptr(PackedCache) cache = packed_cache_new(device, arm, TYPE_F32, TOKENS, error);
    if (!cache)
        return NULL;
    g_autofree float *original = g_new(float, VALUES), *restored = g_new0(float, VALUES);
    fill_normal(original, seed);
    packed_cache_append(cache, 0, side_of(original, SIDE_KEYS), side_of(original, SIDE_VALUES));
    for (Side side = 0; side < SIDE_COUNT; side++)
        packed_cache_read(cache, 0, side, side_of(restored, side), 0);
    if (!device_finish(device, error))
        return NULL;

    double squares = 0, largest = 0;
    for (int first = 0; first < VALUES; first += GROUP) {
        double scale = symmetric_scale(original + first, GROUP, format.bits);
        for (int i = first; i < first + GROUP; i++) {
            double miss = fabs((double)restored[i] - original[i]);
            squares += miss * miss;
            largest = MAX(largest, miss / scale);
        }
    }
    if (!(largest <= 0.5 + ROUNDING && isfinite(squares))) {
        error_set(error, EXIT_FAILED, PACKING_FORMAT " gives a value back %g scales off, above its bound of 0.5",
                  largest);
        return NULL;
    }
    json_int_t held = packed_cache_bytes(cache), scales = VALUES / GROUP * format_group_bits(format) / 8,
               wide = VALUES * sizeof(float);
    return json_pack("{sI sI sI sI sI ss sf sf sf}", "original_bytes", wide, "packed_bytes", held - scales,
                     "scale_bytes", scales, "persistent_bytes", held, "dequantized_bytes", wide, "format",
                     PACKING_FORMAT, "bits", 8.0 * (double)held / VALUES, "max_error_in_scales", largest, "mse",
                     squares / VALUES);
}

typedef struct {
    int batch, tokens;
} Shape;

// An arm with the same buffers that needs nothing fitted. A fitted format becomes the plain one with its codes and one
// f16 scale, since laying out a large model's tables would take seconds.
static Arm *stand_in_for(const Arm *arm) {
    Arm *plain = arm_reference(arm->config);
    plain->spared = arm->spared;
    plain->scales = g_new0(float, side_count(arm->config) * SCALES_MAX);
    for (int cell = 0; cell < cell_count(arm->config); cell++) {
        Format format = arm->formats[cell];
        plain->formats[cell] =
            format.kind == FORMAT_FITTED ? (Format){.kind = FORMAT_ABSMAX, .bits = format.bits} : format;
    }
    return plain;
}

static bool measure_arm(json_t *bytes_by_arm, Device *device, const Arm *arm, Shape shape, GError **error) {
    g_autoptr(Arm) plain = stand_in_for(arm);
    json_int_t bytes = 0;
    for (int sequence = 0; sequence < shape.batch; sequence++) {
        g_autoptr(PackedCache) cache = packed_cache_new(device, plain, TYPE_F16, shape.tokens, error);
        if (!cache)
            return false;
        bytes += packed_cache_bytes(cache);
    }
    json_object_set_new(bytes_by_arm, arm->name, json_integer(bytes));
    return true;
}

static json_t *measure_caches(Device *device, const GPtrArray *arms, GError **error) {
    static const Shape shapes[] = {{1, 128}, {1, 512}, {2, 512}};
    const Arm *reference = arms->pdata[0];
    const ModelConfig *config = reference->config;
    g_autoptr(json_t) rows = json_array();
    for (const Shape *shape = shapes; shape < shapes + G_N_ELEMENTS(shapes); shape++) {
        g_autoptr(json_t) bytes = json_object();
        for (guint i = 0; i < arms->len; i++)
            if (!measure_arm(bytes, device, arms->pdata[i], *shape, error))
                return NULL;
        int window = config->windows[config->cached_layers[0]];
        json_array_append_new(rows, json_pack("{si si sO s[iiii] ss sO}", "batch", shape->batch, "tokens",
                                              shape->tokens, "tensor_bytes", json_object_get(bytes, reference->name),
                                              "first_key_shape", shape->batch, config->kv_heads,
                                              window ? MIN(window, shape->tokens) : shape->tokens, config->head_size,
                                              "dtype", "torch.float16", "arm_bytes", bytes));
    }
    return g_steal_pointer(&rows);
}

static void skip_upload([[maybe_unused]] Device *device, [[maybe_unused]] void *to, [[maybe_unused]] const void *from,
                        [[maybe_unused]] size_t bytes) {
}

bool size_add_measured(json_t *figures, const GPtrArray *arms, uint64_t seed, GError **error) {
    Device *device = cpu_open_fastest(error);
    if (!device)
        return false;
    bool done = json_object_set_new(figures, "packing", measure_packing(device, seed, error)) == 0;
    // Nothing reads the caches, and clearing a large model's would take longer than all the rest.
    device->ops.upload = skip_upload;
    done = done && json_object_set_new(figures, "cache", measure_caches(device, arms, error)) == 0;
    device->ops.close(device);
    return done;
}
