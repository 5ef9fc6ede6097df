#include "pass/pass.h"

static void upload_positions(Pass *pass) {
    g_autofree int32_t *positions = g_new(int32_t, pass->rows);
    int64_t row = 0, longest = 0;
    for (int64_t sample = 0; sample < pass->batch.count; sample++) {
        longest = MAX(longest, batch_length(pass->batch, sample));
        for (int32_t position = 0; position < batch_length(pass->batch, sample); position++)
            positions[row++] = position;
    }
    pass->positions = arena_upload(&pass->arena, positions, pass->rows * sizeof *positions);

    pass->rope_table = rope_table_new(pass->config, longest);
    g_autofree float *angles = pass->rope_table.data;
    pass->rope_table.data = arena_upload(&pass->arena, angles, matrix_bytes(pass->rope_table));
}

Matrix pass_new_side(Pass *pass, NumberType type) {
    return arena_matrix(&pass->arena, type, pass->rows, pass->config->kv_heads * pass->config->head_size);
}

Activations pass_new_activations(Pass *pass, bool for_backward) {
    const ModelConfig *config = pass->config;
    Arena *arena = &pass->arena;
    NumberType type = pass->engine->type;
    Activations made = {.queries = arena_matrix(arena, type, pass->rows, config->heads * config->head_size),
                        .attended = arena_matrix(arena, type, pass->rows, config->heads * config->head_size),
                        .exact = {pass_new_side(pass, TYPE_F32), pass_new_side(pass, TYPE_F32)},
                        .projected = pass->now.projected,
                        // bf16 has too few digits to be rounded both before and after the activation.
                        .mlp_hidden = arena_matrix(arena, type == TYPE_BF16 ? TYPE_F32 : type,
                                                   for_backward ? pass->rows : pass->chunk_rows,
                                                   config->mlp_width * (config->family->names->gate ? 2 : 1))};
    bool keeps_projection = for_backward && config->family->query_norm;
    if (keeps_projection || !made.projected.rows)
        made.projected = arena_matrix(arena, TYPE_F32, keeps_projection ? pass->rows : pass->chunk_rows,
                                      (config->heads + 2 * config->kv_heads) * config->head_size);
    if (for_backward) {
        made.input = pass_new_residual(pass);
        made.middle = pass_new_residual(pass);
        made.log_sum_exp = arena_matrix(arena, TYPE_F32, pass->rows, config->heads).data;
    }
    return made;
}

Pass pass_start(Engine *engine, Batch batch, bool for_backward) {
    const ModelConfig *config = &engine->model->config;
    Pass pass = {.engine = engine,
                 .device = engine->device,
                 .config = config,
                 .arena = arena_new(engine->device),
                 .batch = batch,
                 .rows = batch.starts[batch.count] - batch.starts[0]};
    pass.chunk_rows = MIN(pass.rows, engine->device->chunk_rows);
    upload_positions(&pass);
    pass.now = pass_new_activations(&pass, for_backward);
    for (Side side = 0; side < SIDE_COUNT; side++)
        pass.stored[side] = pass_new_side(&pass, engine->type);
    pass.embedded = arena_matrix(&pass.arena, engine->model->embedding.type, pass.chunk_rows, config->width);
    pass.normed = arena_matrix(&pass.arena, engine->type, pass.chunk_rows, config->width);
    pass.mlp_activated = arena_matrix(&pass.arena, engine->type, pass.chunk_rows, config->mlp_width);
    return pass;
}

bool pass_check(Pass *pass, GError **error) {
    // Linux grants host memory that it does not have, and kills the process that then uses it.
    if (!pass->device->is_gpu && pass->arena.bytes > pass->device->ops.free_bytes(pass->device))
        pass->arena.exhausted = true;
    return arena_check(&pass->arena, "the activations; use a shorter --context or fewer arms", error);
}

void pass_clear(Pass *pass) {
    pass->engine->peak_bytes = pass->arena.bytes + engine_weight_bytes(pass->engine);
    arena_clear(&pass->arena);
}

Matrix pass_new_residual(Pass *pass) {
    return arena_matrix(&pass->arena, TYPE_F32, pass->rows, pass->config->width);
}

// The rows are picked on the host, so that the table need not be on the device.
void pass_embed(Pass *pass, Matrix residual) {
    Matrix table = pass->engine->model->embedding;
    const int32_t *tokens = batch_sample(pass->batch, 0);
    size_t row_bytes = table.cols * type_bytes(table.type);
    g_autofree char *picked = g_malloc(pass->chunk_rows * row_bytes);
    for (int64_t first = 0; first < pass->rows; first += pass->chunk_rows) {
        Matrix out = pass_chunk(pass, residual, first);
        for (int64_t row = 0; row < out.rows; row++)
            memcpy(picked + row * row_bytes, matrix_at(table, tokens[first + row], 0), row_bytes);
        pass->device->ops.upload(pass->device, pass->embedded.data, picked, out.rows * row_bytes);
        pass->device->ops.convert(pass->device, out, matrix_rows(pass->embedded, 0, out.rows));
    }
}

void pass_report(const Pass *pass, double share_done) {
    if (pass->engine->report)
        pass->engine->report(share_done);
}
