#include "pass/two_halves.h"

#include "model/encoder_decoder.h"

TwoHalves two_halves_start(Engine *engine, int64_t rows) {
    const ModelConfig *config = &engine->model->config;
    NumberType type = engine->type;
    int64_t chunk = MIN(rows, engine->chunk_rows), inner = config->heads * config->head_size;
    TwoHalves pass = {.engine = engine, .arena = engine_new_arena(engine), .rows = rows, .chunk_rows = chunk};
    Arena *arena = &pass.arena;
    pass.residual = arena_matrix(arena, TYPE_F32, rows, config->width);
    pass.encoded = arena_matrix(arena, type, rows, config->width);
    pass.normed = arena_matrix(arena, type, rows, config->width);
    pass.projected = arena_matrix(arena, type, rows, 3 * inner);
    pass.mixed = arena_matrix(arena, type, rows, inner);
    pass.weights = arena_matrix(arena, type, chunk, round_up(rows, 8));
    pass.figures = arena_allocate(arena, chunk * FIGURE_COUNT * sizeof(float));
    pass.encoder_norm = arena_allocate(arena, config->width * sizeof(float));
    for (Half half = 0; half < HALF_COUNT; half++)
        pass.biases[half] = arena_matrix(arena, TYPE_F32, config->heads, 2 * rows - 1);
    if (config->mlp_width) {
        pass.hidden = arena_matrix(arena, hidden_type(type), chunk, (1 + config->halves.gated) * config->mlp_width);
        pass.activated = arena_matrix(arena, type, chunk, config->mlp_width);
    }
    if (config_has_experts(config)) {
        BankShape shape = config->banks[BANK_ROUTED];
        pass.wide_normed = arena_matrix(arena, TYPE_F32, rows, config->width);
        pass.routing = routing_new(arena, shape, true, rows);
        pass.mixture = mixture_new(arena, shape, config->activation, type, config->width, rows, chunk, false);
        pass.mixture.capacity = config->halves.capacity;
    }
    return pass;
}

void two_halves_clear(TwoHalves *pass) {
    arena_clear(&pass->arena);
}

size_t two_halves_bytes(const Engine *engine, int64_t rows) {
    Engine counting = *engine;
    counting.only_counts = true;
    g_auto(TwoHalves) pass = two_halves_start(&counting, rows);
    return pass.arena.bytes + engine->model->config.head_size * pass.weights.cols * sizeof(float); // a head's values
}

// Zeroed, with the shape of a dense matrix on the device.
static Matrix host_twin(Matrix matrix) {
    matrix.data = g_malloc0(matrix_bytes(matrix));
    return matrix;
}

static void upload_twin(Device *device, void *to, Matrix twin) {
    device->ops.upload(device, to, twin.data, matrix_bytes(twin));
    g_free(twin.data);
}

static void upload_constants(const TwoHalves *pass) {
    const Model *model = pass->engine->model;
    Device *device = pass->engine->device;
    upload_twin(device, pass->weights.data, host_twin(pass->weights)); // its padding stays zero
    Matrix norm = host_twin(matrix_dense(NULL, TYPE_F32, 1, model->config.width));
    for (int64_t col = 0; col < norm.cols; col++)
        matrix_set(norm, 0, col, matrix_get(model->encoder_norm.weight, 0, col));
    upload_twin(device, pass->encoder_norm, norm);
    for (Half half = 0; half < HALF_COUNT; half++) {
        Matrix bias = host_twin(pass->biases[half]);
        encoder_decoder_fill_bias(bias, model, half);
        upload_twin(device, pass->biases[half].data, bias);
    }
}

static void start_half(const TwoHalves *pass, Half half, const int32_t *tokens) {
    const Model *model = pass->engine->model;
    Device *device = pass->engine->device;
    if (half == DECODER)
        device->ops.norm(device, pass->encoded, pass->residual,
                         &(Norm){.weight = pass->encoder_norm, .epsilon = model->config.norm_epsilon});
    Matrix embedded = host_twin(pass->residual);
    for (int64_t row = 0; row < embedded.rows; row++) {
        int32_t token = half == ENCODER ? tokens[row] : row ? tokens[row - 1] : model->config.halves.start_token;
        for (int64_t col = 0; col < embedded.cols; col++)
            matrix_set(embedded, row, col, matrix_get(model->embedding, token, col));
    }
    upload_twin(device, pass->residual.data, embedded);
}

typedef enum { QUERIES, KEYS, VALUES } Role;

static Matrix of_role(Matrix projected, Role role) {
    return matrix_cols(projected, role * (projected.cols / 3), projected.cols / 3);
}

static Matrix bias_of(const TwoHalves *pass, Reading reading) {
    return reading == READ_ACROSS ? (Matrix){0} : pass->biases[reading == READ_IN_ENCODER ? ENCODER : DECODER];
}

// On the host: [heads * head size, the columns of `weights`].
static Matrix transposed_values(const TwoHalves *pass) {
    Device *device = pass->engine->device;
    Matrix values = host_twin(pass->mixed);
    Matrix turned = host_twin(matrix_dense(NULL, values.type, values.cols, pass->weights.cols));
    device->ops.convert(device, pass->mixed, of_role(pass->projected, VALUES));
    device->ops.download(device, values.data, pass->mixed.data, matrix_bytes(values));
#pragma omp parallel for
    for (int64_t first = 0; first < values.cols; first += 8)
        for (int64_t row = 0; row < values.rows; row++)
            for (int64_t col = first; col < first + 8; col++)
                matrix_set(turned, col, row, matrix_get(values, row, col));
    g_free(values.data);
    return turned;
}

// The fused attention op is causal and has no bias, so here a head's probabilities multiply its values as a matrix.
static bool mix_head(const TwoHalves *pass, Reading reading, int head, Matrix values, GError **error) {
    Device *device = pass->engine->device;
    int64_t size = values.rows;
    Matrix bias = bias_of(pass, reading);
    g_auto(Arena) arena = arena_new(device);
    Weights packed = arena_pack(&arena, &values, 1, values.type);
    for (int64_t first = 0; packed.data && first < pass->rows; first += pass->chunk_rows) {
        int64_t count = MIN(pass->chunk_rows, pass->rows - first);
        Matrix weights = matrix_rows(pass->weights, 0, count);
        AttentionMatrix call = {
            .out = matrix_cols(weights, 0, pass->rows),
            .figures = pass->figures,
            .queries = matrix_cols(matrix_rows(of_role(pass->projected, QUERIES), first, count), head * size, size),
            .keys = matrix_cols(of_role(pass->projected, KEYS), head * size, size),
            .start = first,
            .causal = reading == READ_IN_DECODER,
            .scale = pass->engine->model->config.attention_scale,
            .bias = bias.data ? matrix_at(bias, head, pass->rows - first - count) : NULL};
        device->ops.attention_matrix(device, &call);
        device->ops.matmul(device, matrix_cols(matrix_rows(pass->mixed, first, count), head * size, size), weights,
                           &packed, NULL, false);
    }
    return arena_check(&arena, "a head's values", error);
}

static bool agree(Watcher watcher, bool sound, GError **error) {
    return watcher.agree ? watcher.agree(sound, error) : sound;
}

static bool add_attention(const TwoHalves *pass, const LayerWeights *layer, Reading reading, int number,
                          Watcher watcher, GError **error) {
    const ModelConfig *config = &pass->engine->model->config;
    Device *device = pass->engine->device;
    const BranchWeights *branch = reading == READ_ACROSS ? &layer->cross : &layer->branches[BRANCH_MIXER];
    Matrix queries = of_role(pass->projected, QUERIES), keys = of_role(pass->projected, KEYS);
    device->ops.norm(device, pass->normed, pass->residual, &branch->norm);
    linear_apply(device, reading == READ_ACROSS ? queries : pass->projected, pass->normed, &branch->in, false);
    if (reading == READ_ACROSS)
        linear_apply(device, matrix_cols(keys, 0, 2 * keys.cols), pass->encoded, &layer->cross_keys, false);
    if (watcher.see_attention &&
        !watcher.see_attention(watcher.context, reading, number, queries, keys, bias_of(pass, reading), error))
        return false;
    Matrix values = transposed_values(pass);
    bool sound = true;
    for (int head = 0; head < config->heads && sound; head++)
        sound = mix_head(pass, reading, head, matrix_rows(values, head * config->head_size, config->head_size), error);
    g_free(values.data);
    linear_apply(device, pass->residual, pass->mixed, &branch->out, true);
    return agree(watcher, sound, error);
}

static void add_mlp(const TwoHalves *pass, const BranchWeights *branch) {
    Device *device = pass->engine->device;
    device->ops.norm(device, pass->normed, pass->residual, &branch->norm);
    for (int64_t first = 0; first < pass->rows; first += pass->chunk_rows) {
        int64_t count = MIN(pass->chunk_rows, pass->rows - first);
        Matrix hidden = matrix_rows(pass->hidden, 0, count), activated = matrix_rows(pass->activated, 0, count);
        linear_apply(device, hidden, matrix_rows(pass->normed, first, count), &branch->in, false);
        device->ops.activate(device, activated, hidden, pass->engine->model->config.activation);
        linear_apply(device, matrix_rows(pass->residual, first, count), activated, &branch->out, true);
    }
}

// All rows at once, since an expert's capacity is for the whole sequence.
static void add_experts(const TwoHalves *pass, const LayerWeights *layer) {
    Device *device = pass->engine->device;
    device->ops.norm(device, pass->wide_normed, pass->residual, &layer->branches[BRANCH_EXPERTS].norm);
    mixture_route(&pass->mixture, pass->routing, pass->wide_normed, &layer->banks[BANK_ROUTED]);
    mixture_add(&pass->mixture, pass->residual, pass->wide_normed, pass->routing, &layer->banks[BANK_ROUTED]);
}

static bool run_layer(const TwoHalves *pass, Half half, int number, Watcher watcher, GError **error) {
    const ModelConfig *config = &pass->engine->model->config;
    int index = config_first_layer(config, half) + number;
    const LayerWeights *layer = engine_layer(pass->engine, index, false, error);
    if (!agree(watcher, layer, error) || !layer ||
        !add_attention(pass, layer, half == ENCODER ? READ_IN_ENCODER : READ_IN_DECODER, number, watcher, error) ||
        (half == DECODER && !add_attention(pass, layer, READ_ACROSS, number, watcher, error)))
        return false;
    if (config->routed[index])
        add_experts(pass, layer);
    else
        add_mlp(pass, &layer->branches[BRANCH_MLP]);
    return !watcher.see_layer ||
           watcher.see_layer(watcher.context, half, number, config->routed[index] ? &pass->routing : NULL, error);
}

bool two_halves_run(TwoHalves *pass, const int32_t *tokens, int first, int end, Watcher watcher, GError **error) {
    const ModelConfig *config = &pass->engine->model->config;
    if (!agree(watcher, arena_check(&pass->arena, "the activations", error), error))
        return false;
    upload_constants(pass);
    for (int index = first; index < end; index++) {
        Half half = index < config->halves.layers[ENCODER] ? ENCODER : DECODER;
        int number = index - config_first_layer(config, half);
        if (number == 0)
            start_half(pass, half, tokens);
        if (!run_layer(pass, half, number, watcher, error))
            return false;
    }
    return true;
}
