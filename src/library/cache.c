#include "cache/packed.h"
#include "kernels/cpu/cpu.h"
#include "library/handles.h"

// A full cache grows by an eighth, so that it holds little unused room and is still seldom copied.
enum { GROWTH_SHARE = 8, GROWTH_MIN = 16 };

struct KvcalCache {
    KvcalArm *arm;
    Device *device; // its own, as a device has scratch memory
    PackedCache *packed;
};

static bool check_tokens(int64_t tokens, int64_t most, const char *limit, GError **error) {
    return (tokens >= 0 && tokens <= most) || fail_input(error, "tokens is %lld, but must be from 0 to %lld, %s",
                                                         (long long)tokens, (long long)most, limit);
}

static KvcalCache *copy_of(const PackedCache *original, KvcalArm *arm, int64_t room, GError **error) {
    KvcalCache *cache = g_new(KvcalCache, 1);
    *cache = (KvcalCache){.arm = g_atomic_rc_box_acquire(arm), .device = cpu_open_fastest(error)};
    cache->packed = cache->device ? packed_cache_copy(cache->device, original, error) : NULL;
    if (!cache->packed || !packed_cache_reserve(cache->packed, room, error))
        g_clear_pointer(&cache, kvcal_cache_close);
    return cache;
}

KvcalStatus kvcal_cache_open(KvcalCache **cache, KvcalArm *arm, int64_t tokens) {
    g_autoptr(GError) error = NULL;
    if (!check_given(cache, "cache", &error))
        return status_of(false, &error);
    bool is_sound =
        check_tokens(tokens, PACKED_CAPACITY_MAX, "the longest sequence", &error) && check_given(arm, "arm", &error);
    *cache = is_sound ? copy_of(arm->empty, arm, tokens, &error) : NULL;
    return status_of(*cache != NULL, &error);
}

KvcalStatus kvcal_cache_copy(KvcalCache **copy, const KvcalCache *cache) {
    g_autoptr(GError) error = NULL;
    if (!check_given(copy, "copy", &error))
        return status_of(false, &error);
    *copy = check_given(cache, "cache", &error) ? copy_of(cache->packed, cache->arm, 0, &error) : NULL;
    return status_of(*copy != NULL, &error);
}

void kvcal_cache_close(KvcalCache *cache) {
    if (!cache)
        return;
    packed_cache_free(cache->packed);
    if (cache->device)
        cache->device->ops.close(cache->device);
    kvcal_arm_close(cache->arm);
    g_free(cache);
}

int64_t kvcal_cache_bytes(const KvcalCache *cache) {
    return cache ? packed_cache_bytes(cache->packed) : 0;
}

static bool read_shape(KvcalLayer *shape, const KvcalCache *cache, int layer, GError **error) {
    return check_given(cache, "cache", error) && library_layer_shape(shape, cache->arm, layer, error) &&
           (shape->key_width || fail_input(error, "layer %d caches no keys and values", layer));
}

static bool check_sides(const float *keys, const float *values, int64_t tokens, GError **error) {
    return !tokens || (check_given(keys, "keys", error) && check_given(values, "values", error));
}

static Matrix rows_at(const float *floats, int64_t rows, int width) {
    return matrix_dense((float *)floats, TYPE_F32, rows, width);
}

static bool make_room(PackedCache *packed, int64_t length, GError **error) {
    int64_t capacity = packed_cache_capacity(packed), grown = capacity + MAX(capacity / GROWTH_SHARE, GROWTH_MIN);
    return length <= capacity || packed_cache_reserve(packed, CLAMP(grown, length, PACKED_CAPACITY_MAX), error);
}

static bool append(KvcalCache *cache, int layer, const float *keys, const float *values, int64_t tokens,
                   GError **error) {
    KvcalLayer shape;
    if (!read_shape(&shape, cache, layer, error))
        return false;
    int64_t length = packed_cache_length(cache->packed, layer);
    if (!check_tokens(tokens, PACKED_CAPACITY_MAX - length, "what the longest sequence leaves", error) ||
        !check_sides(keys, values, tokens, error) || !make_room(cache->packed, length + tokens, error))
        return false;
    if (tokens)
        packed_cache_append(cache->packed, layer, rows_at(keys, tokens, shape.key_width),
                            rows_at(values, tokens, shape.value_width));
    return device_finish(cache->device, error);
}

KvcalStatus kvcal_append(KvcalCache *cache, int layer, const float *keys, const float *values, int64_t tokens) {
    g_autoptr(GError) error = NULL;
    return status_of(append(cache, layer, keys, values, tokens, &error), &error);
}

static bool read_back(KvcalCache *cache, int layer, float *keys, float *values, int64_t tokens, GError **error) {
    KvcalLayer shape;
    if (!read_shape(&shape, cache, layer, error))
        return false;
    int64_t length = packed_cache_length(cache->packed, layer);
    if (!check_tokens(tokens, length - packed_cache_first(cache->packed, layer), "what the layer holds", error) ||
        !check_sides(keys, values, tokens, error))
        return false;
    if (tokens) {
        packed_cache_read(cache->packed, layer, SIDE_KEYS, rows_at(keys, tokens, shape.key_width), length - tokens);
        packed_cache_read(cache->packed, layer, SIDE_VALUES, rows_at(values, tokens, shape.value_width),
                          length - tokens);
    }
    return device_finish(cache->device, error);
}

KvcalStatus kvcal_read(KvcalCache *cache, int layer, float *keys, float *values, int64_t tokens) {
    g_autoptr(GError) error = NULL;
    return status_of(read_back(cache, layer, keys, values, tokens, &error), &error);
}

static bool attend(KvcalCache *cache, int layer, float *out, const float *query, GError **error) {
    KvcalLayer shape;
    if (!read_shape(&shape, cache, layer, error) || !check_given(out, "out", error) ||
        !check_given(query, "query", error))
        return false;
    if (!packed_cache_length(cache->packed, layer))
        return fail_input(error, "layer %d holds no token yet", layer);
    packed_cache_attend(cache->packed, layer, rows_at(out, 1, shape.out_width), rows_at(query, 1, shape.query_width));
    return device_finish(cache->device, error);
}

KvcalStatus kvcal_attend(KvcalCache *cache, int layer, float *out, const float *query) {
    g_autoptr(GError) error = NULL;
    return status_of(attend(cache, layer, out, query, &error), &error);
}
