#include "pass/storage.h"

static DeviceTable *fill_tables(DeviceTable *tables, Arena *arena, const Arm *arm) {
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        if (arm->formats[cell].kind == FORMAT_FITTED && !tables[cell].forward.weights.data)
            tables[cell] =
                table_upload(arena, table_at(g_bytes_get_data(arm->tables, NULL), cell, arm->config->head_size));
    return tables;
}

// Where the weights stay on the device, so do the tables of a pass's first plan: the next span will want them again.
static DeviceTable *upload_tables(Pass *pass, const Arm *arm) {
    Engine *engine = pass->engine;
    KeptTables *kept = &engine->tables;
    bool is_first = !pass->one_head.rows, keeps = engine_is_resident(engine) && !engine->only_counts;
    size_t bytes = cell_count(pass->config) * sizeof(DeviceTable);
    if (is_first) {
        pass->transformed = pass_new_side(pass, SIDE_VALUES, TYPE_F32);
        pass->decoded = pass_new_side(pass, SIDE_VALUES, TYPE_F32);
        pass->one_head = arena_matrix(&pass->arena, TYPE_F32, pass->rows, pass->config->head_size);
    }
    if (keeps && is_first && (kept->source != arm->tables || kept->arena.exhausted)) {
        engine_drop_tables(engine);
        *kept = (KeptTables){.arena = arena_new(pass->device), .source = g_bytes_ref(arm->tables)};
        kept->cells = arena_on_host(&kept->arena, bytes);
    }
    if (!keeps || kept->source != arm->tables)
        return fill_tables(arena_on_host(&pass->arena, bytes), &pass->arena, arm);
    size_t counted = is_first ? 0 : kept->arena.bytes;
    fill_tables(kept->cells, &kept->arena, arm);
    pass->arena.bytes += kept->arena.bytes - counted;
    pass->arena.exhausted |= kept->arena.exhausted;
    return kept->cells;
}

static const Format *upload_query_formats(Pass *pass, Format format) {
    Matrix queries = pass->now.queries;
    if (!pass->rounded_queries.rows) {
        pass->rounded_queries = arena_matrix(&pass->arena, queries.type, queries.rows, queries.cols);
        pass->wide_queries = arena_matrix(&pass->arena, TYPE_F32, pass->chunk_rows, queries.cols);
    }
    return query_formats_upload(&pass->arena, format, pass->config->heads);
}

DeviceArm storage_add_arm(Pass *pass, const Arm *arm) {
    int cells = cell_count(pass->config);
    g_autofree Format *spared = g_new(Format, cells);
    for (int cell = 0; cell < cells; cell++)
        spared[cell] = format_spared(arm->formats[cell]);
    for (Side side = 0; side < SIDE_COUNT; side++)
        if (arm->spared.recent && !pass->recent[side].rows)
            pass->recent[side] = pass_new_side(pass, side, pass->engine->type);
    if (config_has_latent(pass->config) && arm->spared.recent && arm_first_layer(arm) < pass->config->layers)
        expansion_add_recent(&pass->expansion, &pass->arena);
    return (DeviceArm){
        arm,
        arena_upload(&pass->arena, arm->formats, cells * sizeof(Format)),
        arena_upload(&pass->arena, spared, cells * sizeof(Format)),
        arm->scales ? arena_upload(&pass->arena, arm->scales, side_count(pass->config) * SCALES_MAX * sizeof(float))
                    : NULL,
        arm->tables ? upload_tables(pass, arm) : NULL,
        arm->query_format.kind != FORMAT_EXACT ? upload_query_formats(pass, arm->query_format) : NULL};
}

void storage_round_queries(Attention *call, Pass *pass, DeviceArm arm) {
    if (!arm.query_formats || arm_is_exact(arm.arm, pass->layer, SIDE_KEYS))
        return;
    Matrix rounded = matrix_rows(pass->rounded_queries, 0, call->queries.rows);
    for (int64_t first = 0; first < rounded.rows; first += pass->chunk_rows) {
        Matrix wide = matrix_rows(pass->wide_queries, 0, MIN(pass->chunk_rows, rounded.rows - first));
        pass->device->ops.convert(pass->device, wide, matrix_rows(call->queries, first, wide.rows));
        pass->device->ops.quantize(pass->device, &(Quantize){.out = matrix_rows(rounded, first, wide.rows),
                                                             .in = wide,
                                                             .formats = arm.query_formats,
                                                             .head_size = call->head_size});
    }
    call->queries = rounded;
}

// One side of one sample in one layer.
typedef struct {
    Pass *pass;
    DeviceArm arm;
    Side side;
    int first_cell;
    int64_t first, length;
    bool has_tables;
    const float *scales;
} Stretch;

static Matrix rows_of(const Stretch *stretch, Matrix matrix) {
    return matrix_rows(matrix, stretch->first, stretch->length);
}

static Matrix scratch_of(const Stretch *stretch, Matrix buffer) {
    return rows_of(stretch, pass_side_scratch(stretch->pass, buffer, stretch->side));
}

static Transform transform_of(const Stretch *stretch) {
    const Pass *pass = stretch->pass;
    return (Transform){.device = pass->device,
                       .config = pass->config,
                       .layer = pass->layer,
                       .side = stretch->side,
                       .formats = stretch->arm.arm->formats,
                       .tables = stretch->arm.tables,
                       .rope_table = pass->rope_table,
                       .positions = pass->positions + stretch->first,
                       .one_head = pass->one_head};
}

// The first `spared` rows are stored in f16.
static Matrix round_trip(const Stretch *stretch, Matrix out, Matrix in, int64_t spared) {
    Device *device = stretch->pass->device;
    Matrix decoded = stretch->has_tables ? scratch_of(stretch, stretch->pass->decoded) : out;
    const int64_t edges[] = {0, spared, in.rows};
    for (int part = 0; part < 2; part++) {
        int64_t count = edges[part + 1] - edges[part];
        const Format *formats = part ? stretch->arm.formats : stretch->arm.spared_formats;
        if (count > 0)
            device->ops.quantize(device, &(Quantize){.out = matrix_rows(decoded, edges[part], count),
                                                     .in = matrix_rows(in, edges[part], count),
                                                     .formats = formats + stretch->first_cell,
                                                     .head_size = stretch->pass->config->head_size,
                                                     .start = edges[part],
                                                     .scales = stretch->scales,
                                                     .keys = stretch->side == SIDE_KEYS,
                                                     .waited = part && stretch->arm.arm->spared.recent});
    }
    if (stretch->has_tables)
        transform_undo(transform_of(stretch), out, decoded);
    return out;
}

void storage_read(Attention *call, Pass *pass, DeviceArm arm, int layer, int64_t first, int64_t length) {
    Matrix *far[SIDE_COUNT] = {&call->keys, &call->values},
           *near[SIDE_COUNT] = {&call->recent_keys, &call->recent_values};
    for (Side side = 0; side < SIDE_COUNT; side++) {
        Stretch stretch = {pass,
                           arm,
                           side,
                           cell_number(pass->config, (Cell){layer, side, 0}),
                           first,
                           length,
                           arm_count_kind(arm.arm, layer, side, FORMAT_FITTED) > 0,
                           arm.scales ? arm.scales + side_number(pass->config, layer, side) * SCALES_MAX : NULL};
        Matrix exact = rows_of(&stretch, pass->now.exact[side]), stored = rows_of(&stretch, pass->stored[side]);
        if (arm_is_exact(arm.arm, layer, side)) {
            *far[side] = *near[side] = device_narrow(pass->device, stored, exact);
            continue;
        }
        Matrix in = stretch.has_tables ? scratch_of(&stretch, pass->transformed) : exact;
        if (stretch.has_tables)
            transform_apply(transform_of(&stretch), in, exact);
        *far[side] = *near[side] = round_trip(&stretch, stored, in, MIN(arm.arm->spared.sinks, length));
        if (arm.arm->spared.recent)
            *near[side] = round_trip(&stretch, rows_of(&stretch, pass->recent[side]), in, length);
    }
}
