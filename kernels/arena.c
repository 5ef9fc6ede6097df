#include "kernels/arena.h"

Arena arena_new(Device *device) {
    return (Arena){
        .device = device, .blocks = g_ptr_array_new(), .host_blocks = g_ptr_array_new_with_free_func(g_free)};
}

void arena_clear(Arena *arena) {
    for (guint i = 0; arena->blocks && i < arena->blocks->len; i++)
        arena->device->ops.release(arena->device, arena->blocks->pdata[i]);
    g_clear_pointer(&arena->blocks, g_ptr_array_unref);
    g_clear_pointer(&arena->host_blocks, g_ptr_array_unref);
    arena->bytes = 0;
}

static void *keep(Arena *arena, void *block, size_t bytes) {
    arena->bytes += bytes;
    if (block)
        g_ptr_array_add(arena->blocks, block);
    else
        arena->exhausted = true;
    return block;
}

void *arena_allocate(Arena *arena, size_t bytes) {
    return keep(arena, arena->exhausted ? NULL : arena->device->ops.allocate(arena->device, bytes), bytes);
}

Matrix arena_matrix(Arena *arena, NumberType type, int64_t rows, int64_t cols) {
    return matrix_dense(arena_allocate(arena, rows * cols * type_bytes(type)), type, rows, cols);
}

void *arena_upload(Arena *arena, const void *host, size_t bytes) {
    void *block = arena_allocate(arena, bytes);
    if (block)
        arena->device->ops.upload(arena->device, block, host, bytes);
    return block;
}

static size_t weight_bytes(Weights weights) {
    return weights.groups * weights.outputs * weights.inputs * type_bytes(weights.type);
}

Weights arena_pack_groups(Arena *arena, const Matrix *host_parts, int part_count, NumberType type, int groups) {
    Weights weights = {.type = type, .inputs = host_parts[0].cols, .groups = groups};
    for (int part = 0; part < part_count / groups; part++)
        weights.outputs += host_parts[part].rows;
    if (!arena->exhausted)
        weights = arena->device->ops.pack_groups(arena->device, host_parts, part_count, type, groups);
    keep(arena, weights.data, weight_bytes(weights));
    return weights;
}

Weights arena_pack(Arena *arena, const Matrix *host_parts, int part_count, NumberType type) {
    return arena_pack_groups(arena, host_parts, part_count, type, 1);
}

void *arena_on_host(Arena *arena, size_t bytes) {
    void *block = g_malloc0(bytes);
    g_ptr_array_add(arena->host_blocks, block);
    return block;
}

bool arena_check(const Arena *arena, const char *purpose, GError **error) {
    return !arena->exhausted || device_out_of_memory(arena->device, purpose, arena->bytes, error);
}

bool device_out_of_memory(Device *device, const char *purpose, size_t bytes, GError **error) {
    g_autofree char *size = g_format_size_full(bytes, G_FORMAT_SIZE_IEC_UNITS);
    return device_finish(device, error) &&
           fail_run(error, "%s is out of memory for %s (%s)", device->name, purpose, size);
}

Matrix device_narrow(Device *device, Matrix buffer, Matrix wide) {
    if (buffer.type == wide.type)
        return wide;
    device->ops.convert(device, buffer, wide);
    return buffer;
}

bool device_finish(Device *device, GError **error) {
    const char *failure = device->ops.finish(device);
    return !failure || fail_run(error, "%s failed: %s", device->name, failure);
}
