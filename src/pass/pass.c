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

    pass->rope_table = rope_table_new(pass->config, pass->engine->only_counts ? 0 : longest);
    pass->rope_table.rows = longest;
    g_autofree float *angles = pass->rope_table.data;
    pass->rope_table.data = arena_upload(&pass->arena, angles, matrix_bytes(pass->rope_table));
}

Matrix pass_new_side(Pass *pass, Side side, NumberType type) {
    return arena_matrix(&pass->arena, type, pass->rows, side_width(pass->config, side));
}

Matrix pass_new_attended(Pass *pass, Matrix *gated) {
    int64_t cols = pass->config->heads * config_query_size(pass->config);
    if (!pass->config->family->gated_attention)
        return arena_matrix(&pass->arena, pass->engine->type, pass->rows, cols);
    *gated = arena_matrix(&pass->arena, pass->engine->type, pass->rows, 2 * cols);
    return matrix_cols(*gated, cols, cols);
}

static void add_attention_activations(Activations *made, Pass *pass, bool for_backward) {
    const ModelConfig *config = pass->config;
    Arena *arena = &pass->arena;
    made->queries = arena_matrix(arena, pass->engine->type, pass->rows, config->heads * config_query_size(config));
    made->attended = pass_new_attended(pass, &made->gated);
    for (Side side = 0; side < SIDE_COUNT; side++)
        made->exact[side] = pass_new_side(pass, side, TYPE_F32);
    bool keeps_projection = for_backward && (config->family->names.query_norm || config->clip > 0);
    int64_t query_cols =
        config->latent.query_rank ? config->latent.query_rank : MAX(made->queries.cols, made->gated.cols);
    made->projected = pass->now.projected;
    if (keeps_projection || !made->projected.rows)
        made->projected = arena_matrix(arena, TYPE_F32, keeps_projection ? pass->rows : pass->chunk_rows,
                                       query_cols + layer_cell_count(config) * config->head_size);
    if (for_backward)
        made->log_sum_exp = arena_matrix(arena, TYPE_F32, pass->rows, config->heads).data;
}

static void add_routing(Activations *made, Pass *pass, bool for_backward) {
    const ModelConfig *config = pass->config;
    for (Bank bank = 0; bank < BANK_COUNT && config->banks[bank].width; bank++) {
        bool has_router = bank == BANK_ROUTED || config->family->names.experts.shared_gate;
        made->routing[bank] = routing_new(&pass->arena, config->banks[bank], has_router, pass->rows);
        if (for_backward)
            made->routing[bank].hidden =
                routing_new_hidden(&pass->arena, config->banks[bank], pass->engine->type, pass->rows);
    }
}

// What the layers that some activations serve have in them.
typedef struct {
    bool attention, delta, mlp, experts;
} Parts;

static Activations new_activations(Pass *pass, bool for_backward, Parts parts) {
    const ModelConfig *config = pass->config;
    Arena *arena = &pass->arena;
    int64_t rows = for_backward ? pass->rows : pass->chunk_rows;
    Activations made = {0};
    if (parts.mlp)
        made.mlp_hidden = arena_matrix(arena, for_backward ? pass->engine->type : hidden_type(pass->engine->type), rows,
                                       config->mlp_width * (config->family->names.gate ? 2 : 1));
    if (parts.experts)
        add_routing(&made, pass, for_backward);
    if (parts.attention)
        add_attention_activations(&made, pass, for_backward);
    if (parts.delta)
        made.delta_in = arena_matrix(arena, TYPE_F32, rows, delta_in_cols(&config->delta));
    const bool has[BRANCH_COUNT] = {true, parts.mlp, parts.experts};
    for (Branch branch = 0; branch < BRANCH_COUNT; branch++) {
        if (has[branch] && (for_backward || (branch == BRANCH_EXPERTS && config->family->experts.beside_attention)))
            made.inputs[branch] = pass_new_residual(pass);
        if (has[branch] && family_has_post_norms(config->family))
            made.outputs[branch] = arena_matrix(arena, TYPE_F32, rows, config->width);
    }
    return made;
}

Activations pass_new_activations(Pass *pass, int layer) {
    bool cached = config_layer_is_cached(pass->config, layer);
    return new_activations(
        pass, true, (Parts){cached, !cached, config_layer_has_mlp(pass->config, layer), pass->config->routed[layer]});
}

// A CPU routes many chunks together, so that an expert's weights serve many rows, and runs their slots a chunk at a
// time, so that those stay in its caches. A GPU's chunks are large, and it takes all their slots at once.
static void add_mixtures(Pass *pass, bool for_backward) {
    enum { CPU_CHUNKS = 8 };
    const ModelConfig *config = pass->config;
    bool is_gpu = pass->device->is_gpu;
    pass->expert_rows = MIN(pass->rows, pass->chunk_rows * (is_gpu ? 1 : CPU_CHUNKS));
    pass->expert_normed = arena_matrix(&pass->arena, pass->engine->type, pass->expert_rows, config->width);
    pass->wide_normed = arena_matrix(&pass->arena, TYPE_F32, pass->chunk_rows, config->width);
    for (Bank bank = 0; bank < BANK_COUNT && config->banks[bank].width; bank++) {
        BankShape shape = config->banks[bank];
        pass->mixtures[bank] =
            mixture_new(&pass->arena, shape, config->activation, pass->engine->type, config->width, pass->expert_rows,
                        pass->engine->chunk_rows * (is_gpu ? shape.rule.chosen : 1), for_backward);
    }
}

static void add_chunk_buffers(Pass *pass) {
    const ModelConfig *config = pass->config;
    Arena *arena = &pass->arena;
    int64_t rows = pass->chunk_rows, delta_width = config->delta.value_heads * config->delta.value_size;
    NumberType type = pass->engine->type;
    pass->embedded = arena_matrix(arena, config->embedding_scale == 1 ? pass->engine->model->embedding.type : TYPE_F32,
                                  rows, config->width);
    pass->host_embedded = arena_on_host(arena, pass->engine->only_counts ? 0 : matrix_bytes(pass->embedded));
    pass->normed = arena_matrix(arena, type, rows, config->width);
    pass->result =
        arena_matrix(arena, type, rows,
                     MAX(MAX(config->mlp_width, config->latent.query_rank), MAX(pass->now.queries.cols, delta_width)));
    if (pass->now.mlp_hidden.rows && pass->now.mlp_hidden.type != hidden_type(type))
        pass->wide_hidden = arena_matrix(arena, hidden_type(type), rows, pass->now.mlp_hidden.cols);
    if (family_has_post_norms(config->family))
        pass->post_normed = arena_matrix(arena, TYPE_F32, rows, config->width);
    if (config->clip > 0 || config->family->whole_norms)
        pass->shaped = arena_matrix(arena, TYPE_F32, rows, pass->now.projected.cols);
    if (config->latent.query_rank)
        pass->shaped = arena_matrix(arena, TYPE_F32, rows, pass->now.queries.cols);
    if (config_has_delta(config)) {
        pass->delta_state = arena_allocate(arena, delta_state_floats(&config->delta) * sizeof(float));
        pass->delta_work =
            arena_allocate(arena, pass->device->ops.delta_work_bytes(pass->device, &config->delta, rows, false));
    }
}

Pass pass_start(Engine *engine, Batch batch, bool for_backward) {
    const ModelConfig *config = &engine->model->config;
    Pass pass = {.engine = engine,
                 .device = engine->device,
                 .config = config,
                 .arena = engine_new_arena(engine),
                 .batch = batch,
                 .rows = batch.starts[batch.count] - batch.starts[0]};
    pass.chunk_rows = MIN(pass.rows, engine->chunk_rows);
    upload_positions(&pass);
    pass.now =
        new_activations(&pass, for_backward,
                        (Parts){true, config_has_delta(config), config->mlp_width > 0, config_has_experts(config)});
    for (Side side = 0; side < SIDE_COUNT; side++)
        pass.stored[side] = pass_new_side(&pass, side, engine->type);
    add_chunk_buffers(&pass);
    if (config_has_latent(config))
        pass.expansion = expansion_new(&pass.arena, engine, pass.rows, pass.chunk_rows);
    if (config_has_experts(config))
        add_mixtures(&pass, for_backward);
    return pass;
}

bool pass_check(Pass *pass, GError **error) {
    // Linux grants host memory that it does not have, and kills the process that then uses it.
    if (!pass->device->is_gpu && pass->arena.bytes > pass->device->ops.free_bytes(pass->device))
        pass->arena.exhausted = true;
    return arena_check(&pass->arena, "the activations; use a shorter --context", error);
}

void pass_clear(Pass *pass) {
    arena_clear(&pass->arena);
}

Matrix pass_new_residual(Pass *pass) {
    return arena_matrix(&pass->arena, TYPE_F32, pass->rows, pass->config->width);
}

// The rows are picked on the host, so that the table need not be on the device.
void pass_embed(Pass *pass, Matrix residual) {
    Matrix table = pass->engine->model->embedding, picked = pass->embedded;
    const int32_t *tokens = batch_sample(pass->batch, 0);
    float scale = pass->config->embedding_scale;
    picked.data = pass->host_embedded;
    for (int64_t first = 0; first < pass->rows; first += pass->chunk_rows) {
        Matrix out = pass_chunk(pass, residual, first);
        picked.rows = out.rows;
        for (int64_t row = 0; row < out.rows; row++)
            if (scale == 1)
                memcpy(matrix_at(picked, row, 0), matrix_at(table, tokens[first + row], 0),
                       table.cols * type_bytes(table.type));
            else
                for (int64_t col = 0; col < table.cols; col++)
                    matrix_set(picked, row, col, scale * matrix_get(table, tokens[first + row], col));
        pass->device->ops.upload(pass->device, pass->embedded.data, picked.data, matrix_bytes(picked));
        pass->device->ops.convert(pass->device, out, matrix_rows(pass->embedded, 0, out.rows));
    }
}

void pass_report(const Pass *pass, double share_done) {
    if (pass->engine->report)
        pass->engine->report(share_done);
}
