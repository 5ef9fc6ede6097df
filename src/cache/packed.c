#include "cache/packed.h"

#include "cache/transform.h"
#include "model/turn.h"

enum { CELL_ALIGNMENT = 64, CHUNK_ROWS = 512 };

// All that depends on the capacity.
typedef struct {
    Arena arena;
    int64_t capacity;
    int64_t bytes;
    PackedCell *host_cells, *cells;
    Matrix rope_table;
    int32_t *positions;
    Matrix rows, one_head; // f32 scratch for a chunk: [rows, layer's cells * head size], and one cell of that
} Room;

struct PackedCache {
    Device *device;
    const Arm *arm;
    const ModelConfig *config;
    NumberType type;
    Arena arena;
    PackedCell *cells;   // on the host, without their bytes
    DeviceTable *tables; // on the host
    const Format *query_formats;
    Matrix queries; // f32 scratch
    int64_t *lengths;
    Room room;
};

static PackedShape shape_of(const PackedCache *cache, int layer, int64_t capacity) {
    return layer_shape(cache->config, layer, cache->arm->spared, capacity);
}

static PackedLayer layer_of(const PackedCache *cache, int layer) {
    const ModelConfig *config = cache->config;
    return (PackedLayer){.shape = shape_of(cache, layer, cache->room.capacity),
                         .cells = cache->room.cells + cell_number(config, (Cell){layer, SIDE_KEYS, 0}),
                         .key_cells = side_heads(config, SIDE_KEYS),
                         .value_cells = side_heads(config, SIDE_VALUES),
                         .latent = config_has_latent(config),
                         .length = cache->lengths[layer]};
}

static Format exact_format(NumberType type) {
    return type == TYPE_F32 ? (Format){.kind = FORMAT_EXACT, .bits = 32}
                            : (Format){.kind = type == TYPE_BF16 ? FORMAT_BF16 : FORMAT_F16, .bits = 16};
}

static void describe_cell(PackedCache *cache, int number, const float *scales) {
    const Arm *arm = cache->arm;
    Cell place = cell_at(cache->config, number);
    Format format = arm->formats[number];
    PackedCell *cell = &cache->cells[number];
    *cell = (PackedCell){.format = format, .spared = format_spared(format), .keys = place.side == SIDE_KEYS};
    if (format.kind == FORMAT_EXACT && format.bits == 16)
        cell->format = cell->spared = exact_format(cache->type);
    if (scales)
        cell->scales = scales + side_number(cache->config, place.layer, place.side) * SCALES_MAX;
    if (format.kind != FORMAT_FITTED)
        return;
    FittedTable table = table_at(g_bytes_get_data(arm->tables, NULL), number, cache->config->head_size);
    cache->tables[number] = table_upload(&cache->arena, table);
    cell->centre = cache->tables[number].inverse.bias;
    cell->inverse = arena_upload(&cache->arena, table.inverse.data, matrix_bytes(table.inverse));
}

static bool check_arm(const Arm *arm, GError **error) {
    g_autofree char *obstacle = arm_obstacle(arm);
    if (obstacle)
        return fail_input(error, "%s is not available: %s", arm->name, obstacle);
    return arm->scales || !arm_needs_scales(arm) ||
           fail_input(error, "%s needs scales that are fitted on a text", arm->name);
}

PackedCache *packed_cache_new(Device *device, const Arm *arm, NumberType type, int64_t capacity, GError **error) {
    if (!check_arm(arm, error))
        return NULL;
    const ModelConfig *config = arm->config;
    g_autoptr(PackedCache) cache = g_new(PackedCache, 1);
    *cache = (PackedCache){.device = device, .arm = arm, .config = config, .type = type, .arena = arena_new(device)};
    Arena *arena = &cache->arena;
    cache->cells = arena_on_host(arena, cell_count(config) * sizeof *cache->cells);
    cache->tables = arena_on_host(arena, cell_count(config) * sizeof *cache->tables);
    cache->lengths = arena_on_host(arena, config->layers * sizeof *cache->lengths);
    const float *scales =
        arm->scales ? arena_upload(arena, arm->scales, side_count(config) * SCALES_MAX * sizeof(float)) : NULL;
    for (int cell = 0; cell < cell_count(config); cell++)
        describe_cell(cache, cell, scales);
    int query_parts = config->heads * (config_has_latent(config) ? layer_cell_count(config) : 1);
    cache->queries = arena_matrix(arena, TYPE_F32, 1, query_parts * config->head_size);
    cache->query_formats = query_formats_upload(arena, arm->query_format, query_parts);
    if (!arena_check(arena, "the cache's tables", error) || !packed_cache_reserve(cache, MAX(capacity, 1), error))
        return NULL;
    return g_steal_pointer(&cache);
}

size_t packed_cache_planned_bytes(const Arm *arm, NumberType type, int64_t capacity) {
    const ModelConfig *config = arm->config;
    // The fitted tables, with their inverses twice; each position's angles; and the scratch of a chunk.
    size_t bytes = arm_fixed_bytes(arm) * 3 / 2 +
                   capacity * (config->rotary.size + config->local_rotary.size + 1) * sizeof(float) +
                   MIN(capacity, CHUNK_ROWS) * (layer_cell_count(config) + 1) * config->head_size * sizeof(float);
    for (int cell = 0; cell < cell_count(config); cell++) {
        Format format = arm->formats[cell];
        bytes +=
            cell_bytes(config, cell, format.kind == FORMAT_EXACT && format.bits == 16 ? exact_format(type) : format,
                       arm->spared, capacity);
    }
    return bytes;
}

void packed_cache_free(PackedCache *cache) {
    if (!cache)
        return;
    arena_clear(&cache->room.arena);
    arena_clear(&cache->arena);
    g_free(cache);
}

static int64_t bytes_at(const PackedCache *cache, int cell, int64_t capacity) {
    return packed_cell_bytes(shape_of(cache, cell_at(cache->config, cell).layer, capacity), &cache->cells[cell]);
}

// A ring that grows has not yet come round, so all that it holds keeps its slot.
static void move_cell(const PackedCache *cache, int layer, const PackedCell *to, int64_t capacity,
                      const PackedCell *from) {
    PackedShape shape = shape_of(cache, layer, capacity), old_shape = shape_of(cache, layer, cache->room.capacity);
    for (StripKind kind = 0; kind < STRIP_COUNT; kind++) {
        PackedStrip strip = strip_of(shape, to, kind), old = strip_of(old_shape, from, kind);
        int64_t slots = strip_used_slots(old_shape, kind, cache->lengths[layer]), whole = slots - slots % BLOCK_TOKENS;
        memcpy(strip.bytes, old.bytes, whole / 8 * old.record_bits);
        for (int64_t slot = whole; slot < slots; slot++)
            for (int unit = 0; unit * UNIT_BITS < old.record_bits; unit++)
                unit_set(strip_record(&strip, slot), unit, unit_get(strip_record(&old, slot), unit));
        PositionSpan held = strip_span(old_shape, kind, cache->lengths[layer]);
        for (int64_t position = held.first; old.ranges && position < held.end;
             position = round_up(position + 1, TOKEN_GROUP))
            memcpy(strip_ranges(&strip, position), strip_ranges(&old, position), shape.size * sizeof *old.ranges);
    }
}

// Through the host, one cell at a time.
static void fill_cell(const PackedCache *cache, const Room *room, int number) {
    Device *device = cache->device;
    int layer = cell_at(cache->config, number).layer;
    int64_t bytes = bytes_at(cache, number, room->capacity), old_bytes = bytes_at(cache, number, cache->room.capacity);
    PackedCell to = cache->cells[number], from = to;
    g_autofree uint8_t *image = to.bytes = g_malloc0(bytes + 1), *old_image = NULL;
    if (cache->lengths[layer]) {
        old_image = from.bytes = g_malloc0(old_bytes);
        device->ops.download(device, old_image, cache->room.host_cells[number].bytes, old_bytes);
        move_cell(cache, layer, &to, room->capacity, &from);
    }
    device->ops.upload(device, room->host_cells[number].bytes, image, bytes);
}

static void add_positions(Room *room, const ModelConfig *config) {
    room->rope_table = rope_table_new(config, room->capacity);
    g_autofree float *angles = room->rope_table.data;
    room->rope_table.data = arena_upload(&room->arena, angles, matrix_bytes(room->rope_table));
    g_autofree int32_t *positions = g_new(int32_t, room->capacity);
    for (int32_t position = 0; position < room->capacity; position++)
        positions[position] = position;
    room->positions = arena_upload(&room->arena, positions, room->capacity * sizeof *positions);
}

static bool fill_room(Room *room, const PackedCache *cache, GError **error) {
    const ModelConfig *config = cache->config;
    Arena *arena = &room->arena;
    int64_t padded_bytes = 0, rows = MIN(room->capacity, CHUNK_ROWS);
    for (int cell = 0; cell < cell_count(config); cell++) {
        room->bytes += bytes_at(cache, cell, room->capacity);
        padded_bytes += round_up(bytes_at(cache, cell, room->capacity), CELL_ALIGNMENT);
    }
    // Linux grants host memory that it does not have.
    arena->exhausted = !cache->device->is_gpu && (size_t)padded_bytes > cache->device->ops.free_bytes(cache->device);
    uint8_t *memory = arena_allocate(arena, padded_bytes);
    if (!arena_check(arena, "the cache", error))
        return false;
    room->host_cells = arena_on_host(arena, cell_count(config) * sizeof(PackedCell));
    for (int cell = 0; cell < cell_count(config); cell++) {
        room->host_cells[cell] = cache->cells[cell];
        room->host_cells[cell].bytes = memory;
        memory += round_up(bytes_at(cache, cell, room->capacity), CELL_ALIGNMENT);
        fill_cell(cache, room, cell);
    }
    room->cells = arena_upload(arena, room->host_cells, cell_count(config) * sizeof(PackedCell));
    room->rows = arena_matrix(arena, TYPE_F32, rows, layer_cell_count(config) * config->head_size);
    room->one_head = arena_matrix(arena, TYPE_F32, rows, config->head_size);
    add_positions(room, config);
    return arena_check(arena, "the cache", error);
}

bool packed_cache_reserve(PackedCache *cache, int64_t capacity, GError **error) {
    if (capacity <= cache->room.capacity)
        return true;
    if (capacity > PACKED_CAPACITY_MAX)
        return fail_input(error, "a cache holds at most %d tokens", PACKED_CAPACITY_MAX);
    Room room = {.arena = arena_new(cache->device), .capacity = capacity};
    if (!fill_room(&room, cache, error)) {
        arena_clear(&room.arena);
        return false;
    }
    arena_clear(&cache->room.arena);
    cache->room = room;
    return true;
}

PackedCache *packed_cache_copy(Device *device, const PackedCache *original, GError **error) {
    g_autoptr(PackedCache) cache = g_memdup2(original, sizeof *original);
    size_t bytes = cache->config->layers * sizeof *cache->lengths;
    cache->device = device;
    cache->arena = arena_new(device);
    cache->lengths = memcpy(arena_on_host(&cache->arena, bytes), original->lengths, bytes);
    cache->queries = arena_matrix(&cache->arena, TYPE_F32, 1, original->queries.cols);
    Room room = {.arena = arena_new(device), .capacity = original->room.capacity};
    bool done = arena_check(&cache->arena, "the cache", error) && fill_room(&room, cache, error);
    cache->room = room;
    return done ? g_steal_pointer(&cache) : NULL;
}

// Attention gives a slot that is not held a weight of zero, which would not hide a NaN that is left there.
void packed_cache_empty(PackedCache *cache) {
    for (int layer = 0; layer < cache->config->layers; layer++) {
        if (!cache->lengths[layer])
            continue;
        cache->lengths[layer] = 0;
        for (int cell = 0; cell < layer_cell_count(cache->config); cell++)
            fill_cell(cache, &cache->room, cell_number(cache->config, (Cell){layer, SIDE_KEYS, 0}) + cell);
    }
}

int64_t packed_cache_capacity(const PackedCache *cache) {
    return cache->room.capacity;
}

int64_t packed_cache_length(const PackedCache *cache, int layer) {
    return cache->lengths[layer];
}

int64_t packed_cache_first(const PackedCache *cache, int layer) {
    return packed_first_held(shape_of(cache, layer, cache->room.capacity), cache->lengths[layer]);
}

int64_t packed_cache_bytes(const PackedCache *cache) {
    return cache->room.bytes;
}

Matrix packed_cache_rope_table(const PackedCache *cache) {
    return cache->room.rope_table;
}

static Transform transform_of(const PackedCache *cache, int layer, Side side, int64_t first) {
    return (Transform){.device = cache->device,
                       .config = cache->config,
                       .layer = layer,
                       .side = side,
                       .formats = cache->arm->formats,
                       .tables = cache->tables,
                       .rope_table = cache->room.rope_table,
                       .positions = cache->room.positions + first,
                       .one_head = cache->room.one_head};
}

static Matrix side_part(const PackedCache *cache, Matrix rows, Side side) {
    return matrix_cols(rows, side * side_width(cache->config, SIDE_KEYS), side_width(cache->config, side));
}

void packed_cache_append(PackedCache *cache, int layer, Matrix keys, Matrix values) {
    g_assert(cache->lengths[layer] + keys.rows <= cache->room.capacity);
    for (int64_t first = 0; first < keys.rows; first += cache->room.rows.rows) {
        Matrix rows = matrix_rows(cache->room.rows, 0, MIN(cache->room.rows.rows, keys.rows - first));
        for (Side side = 0; side < SIDE_COUNT; side++)
            transform_apply(transform_of(cache, layer, side, cache->lengths[layer]), side_part(cache, rows, side),
                            matrix_rows(side == SIDE_KEYS ? keys : values, first, rows.rows));
        cache->lengths[layer] += rows.rows;
        PackedLayer packed = layer_of(cache, layer);
        cache->device->ops.packed_append(cache->device, &packed, rows);
    }
}

void packed_cache_read(PackedCache *cache, int layer, Side side, Matrix out, int64_t first) {
    g_assert(first >= packed_cache_first(cache, layer) && first + out.rows <= cache->lengths[layer]);
    PackedLayer packed = layer_of(cache, layer);
    packed.cells += side * packed.key_cells;
    *(side == SIDE_KEYS ? &packed.value_cells : &packed.key_cells) = 0;
    for (int64_t row = 0; row < out.rows; row += cache->room.rows.rows) {
        Matrix rows =
            matrix_rows(side_part(cache, cache->room.rows, side), 0, MIN(cache->room.rows.rows, out.rows - row));
        cache->device->ops.packed_read(cache->device, rows, &packed, first + row);
        transform_undo(transform_of(cache, layer, side, first + row), matrix_rows(out, row, rows.rows), rows);
    }
}

void packed_cache_attend(PackedCache *cache, int layer, Matrix out, Matrix queries) {
    g_assert(cache->lengths[layer] > 0);
    Device *device = cache->device;
    device->ops.convert(device, cache->queries, queries);
    if (cache->query_formats)
        device->ops.quantize(device, &(Quantize){.out = cache->queries,
                                                 .in = cache->queries,
                                                 .formats = cache->query_formats,
                                                 .head_size = cache->config->head_size});
    device->ops.packed_attention(
        device, &(PackedAttention){.layer = layer_of(cache, layer),
                                   .out = out,
                                   .queries = cache->queries,
                                   .heads = cache->config->heads,
                                   .scale = cache->config->attention_scale,
                                   .type = cache->type,
                                   .rope = rope_of(cache->config, layer, cache->room.rope_table, NULL, TURN_FORWARD)});
}
