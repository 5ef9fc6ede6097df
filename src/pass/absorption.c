#include "pass/absorption.h"

// The rows of the expansion are each head's keys and then its values.
static HeadExpansions load_layer(Arena *arena, const Engine *engine, int layer) {
    const ModelConfig *config = &engine->model->config;
    int plain = config->latent.plain_size, value = config->latent.value_size, size = side_width(config, SIDE_VALUES);
    g_auto(Stack) stack = product_read(&engine->model->layers[layer].expansion, config->storage, engine->type);
    Matrix all = g_array_index(stack.weights, Matrix, 0);
    g_autofree float *turned = g_new(float, (size_t)config->heads * size * plain);
    g_autofree Matrix *keys = g_new(Matrix, config->heads), *values = g_new(Matrix, config->heads);
    for (int head = 0; head < config->heads; head++) {
        keys[head] = matrix_dense(turned + (size_t)head * size * plain, TYPE_F32, size, plain);
        values[head] = matrix_rows(all, head * (plain + value) + plain, value);
        for (int row = 0; row < plain; row++)
            for (int col = 0; col < size; col++)
                matrix_set(keys[head], col, row, matrix_get(all, head * (plain + value) + row, col));
    }
    return (HeadExpansions){arena_pack_groups(arena, keys, config->heads, engine->type, config->heads),
                            arena_pack_groups(arena, values, config->heads, engine->type, config->heads)};
}

Absorption absorption_new(Arena *arena, const Engine *engine) {
    const ModelConfig *config = &engine->model->config;
    Absorption made = {
        .device = engine->device,
        .config = config,
        .layers = arena_on_host(arena, config->layers * sizeof *made.layers),
        .starts = arena_on_host(arena, (config->heads + 1) * sizeof *made.starts),
        .queries = arena_matrix(arena, engine->type, config->heads, layer_cell_count(config) * config->head_size),
        .mixed = arena_matrix(arena, engine->type, config->heads, side_width(config, SIDE_VALUES))};
    for (int layer = 0; layer < config->layers; layer++)
        made.layers[layer] = load_layer(arena, engine, layer);
    for (int head = 0; head <= config->heads; head++)
        made.starts[head] = head;
    return made;
}

static Matrix with_rows(Matrix dense, int64_t rows) {
    return matrix_dense(dense.data, dense.type, rows, dense.rows * dense.cols / rows);
}

void absorption_attend(const Absorption *absorption, PackedCache *cache, int layer, Matrix out, Matrix queries) {
    Device *device = absorption->device;
    const ModelConfig *config = absorption->config;
    const HeadExpansions *weights = &absorption->layers[layer];
    int plain = config->latent.plain_size, rotary = config->head_size;
    Matrix heads = with_rows(queries, config->heads), absorbed = absorption->queries, mixed = absorption->mixed;
    device->ops.convert(device, matrix_cols(absorbed, 0, rotary), matrix_cols(heads, plain, rotary));
    device->ops.matmul_groups(device, matrix_cols(absorbed, rotary, mixed.cols), matrix_cols(heads, 0, plain),
                              &weights->keys, absorption->starts);
    packed_cache_attend(cache, layer, with_rows(mixed, 1), with_rows(absorbed, 1));
    device->ops.matmul_groups(device, matrix_cols(with_rows(out, config->heads), 0, config->latent.value_size), mixed,
                              &weights->values, absorption->starts);
}
