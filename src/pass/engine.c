#include "pass/engine.h"

Engine *engine_open(Device *device, const Model *model, NumberType type, size_t memory, bool for_backward) {
    // A device whose fastest type is f32 widens the others, and a CPU's transposes are copies.
    size_t value_bytes =
        MAX(type_bytes(type), type_bytes(device->fastest_type)) * (for_backward && !device->is_gpu ? 2 : 1);
    ProductValues values = model_product_values(model);
    Engine *engine = g_new(Engine, 1);
    *engine = (Engine){.device = device,
                       .model = model,
                       .type = type,
                       .memory = memory,
                       .weight_bytes = values.all * value_bytes,
                       .part_bytes = values.largest_part * value_bytes,
                       .is_resident = values.all * value_bytes <= memory / 3 * 2,
                       .chunk_rows = device->chunk_rows,
                       .layers = g_new0(LayerWeights, model->config.layers)};
    return engine;
}

// A twentieth is left for what is not counted: the allocator's rounding, norms, biases and the device's own scratch.
size_t engine_spare_bytes(const Engine *engine) {
    size_t usable = engine->memory - engine->memory / 20;
    return usable - MIN(engine_planned_weight_bytes(engine), usable);
}

Arena engine_new_arena(const Engine *engine) {
    Arena arena = arena_new(engine->device);
    arena.exhausted = engine->only_counts;
    return arena;
}

static void unload(Engine *engine) {
    for (int layer = 0; layer < engine->model->config.layers; layer++)
        arena_clear(&engine->layers[layer].arena);
    arena_clear(&engine->head.arena);
}

void engine_drop_tables(Engine *engine) {
    arena_clear(&engine->tables.arena);
    g_clear_pointer(&engine->tables.source, g_bytes_unref);
}

void engine_close(Engine *engine) {
    if (!engine)
        return;
    unload(engine);
    engine_drop_tables(engine);
    g_free(engine->layers);
    g_free(engine);
}

// The values of all parts in a row, each plus `shift` and times `scale`. NULL if there are none.
static const float *load_values(Arena *arena, const Matrix *parts, guint count, float shift, float scale) {
    g_autoptr(GArray) values = g_array_new(FALSE, FALSE, sizeof(float));
    for (guint part = 0; part < count; part++)
        for (int64_t i = 0; i < parts[part].rows * parts[part].cols; i++) {
            float value = (number_load(parts[part].data, parts[part].type, i) + shift) * scale;
            g_array_append_val(values, value);
        }
    return values->len ? arena_upload(arena, values->data, values->len * sizeof(float)) : NULL;
}

static const float *load_vector(Arena *arena, Matrix tensor) {
    return load_values(arena, &tensor, 1, 0, 1);
}

static Norm load_scaled_norm(Arena *arena, NormTensors tensors, const ModelConfig *config, float scale) {
    return (Norm){load_values(arena, &tensors.weight, 1, config->family->norms_add_one ? 1 : 0, scale),
                  load_values(arena, &tensors.bias, 1, 0, scale), config->norm_epsilon, config->family->centred_norms};
}

static Norm load_norm(Arena *arena, NormTensors tensors, const ModelConfig *config) {
    return load_scaled_norm(arena, tensors, config, 1);
}

static Linear load_products(Arena *arena, const Product *products, int count, const Engine *engine, NumberType type) {
    if (!count || !products->count)
        return (Linear){0};
    g_auto(Stack) stack = product_read(products, count, engine->model->config.storage, type);
    return (Linear){
        .weights = arena_pack_groups(arena, (const Matrix *)stack.weights->data, (int)stack.weights->len, type, count),
        .bias = load_values(arena, (const Matrix *)stack.biases->data, stack.biases->len, 0, 1)};
}

static Linear load_linear(Arena *arena, const Product *product, const Engine *engine) {
    return load_products(arena, product, 1, engine, engine->type);
}

static BranchWeights load_branch(Arena *arena, const BranchTensors *from, const Engine *engine) {
    const ModelConfig *config = &engine->model->config;
    return (BranchWeights){load_norm(arena, from->norm, config), load_norm(arena, from->post_norm, config),
                           load_linear(arena, &from->in, engine), load_linear(arena, &from->out, engine)};
}

static BankWeights load_bank(Arena *arena, const BankTensors *bank, const Engine *engine) {
    return (BankWeights){load_products(arena, &bank->router, 1, engine, TYPE_F32),
                         load_products(arena, bank->in, bank->count, engine, engine->type),
                         load_products(arena, bank->out, bank->count, engine, engine->type)};
}

static void load_layer(LayerWeights *weights, const LayerTensors *tensors, const Engine *engine) {
    const ModelConfig *config = &engine->model->config;
    Arena *arena = &weights->arena;
    for (Branch branch = 0; branch < BRANCH_COUNT; branch++)
        weights->branches[branch] = load_branch(arena, &tensors->branches[branch], engine);
    weights->cross = load_branch(arena, &tensors->cross, engine);
    weights->cross_keys = load_linear(arena, &tensors->cross_keys, engine);
    for (Bank bank = 0; bank < BANK_COUNT; bank++)
        weights->banks[bank] = load_bank(arena, &tensors->banks[bank], engine);
    weights->query_norm = load_norm(arena, tensors->query_norm, config).weight;
    weights->key_norm = load_norm(arena, tensors->key_norm, config).weight;
    weights->query_up = load_linear(arena, &tensors->query_up, engine);
    weights->expansion = load_linear(arena, &tensors->expansion, engine);
    weights->delta = config->delta;
    weights->delta.filter = load_vector(arena, tensors->delta.filter);
    weights->delta.decay_log = load_vector(arena, tensors->delta.decay_log);
    weights->delta.decay_bias = load_vector(arena, tensors->delta.decay_bias);
    weights->delta.norm_weight = load_vector(arena, tensors->delta.norm_weight);
}

static void load_transposed(Arena *arena, Linear *linear) {
    if (linear->weights.data && !linear->transposed.data)
        linear->transposed = arena_transpose(arena, &linear->weights);
}

// False if the arena is filled already.
static bool start_loading(Engine *engine, Arena *arena) {
    if (arena->blocks)
        return false;
    if (!engine->is_resident)
        unload(engine);
    *arena = arena_new(engine->device);
    return true;
}

const LayerWeights *engine_layer(Engine *engine, int layer, bool backward, GError **error) {
    LayerWeights *weights = &engine->layers[layer];
    Arena *arena = &weights->arena;
    if (start_loading(engine, arena)) {
        weights->index = layer;
        load_layer(weights, &engine->model->layers[layer], engine);
    }
    for (Branch branch = 0; backward && branch < BRANCH_COUNT; branch++) {
        load_transposed(arena, &weights->branches[branch].in);
        load_transposed(arena, &weights->branches[branch].out);
    }
    for (Bank bank = 0; backward && bank < BANK_COUNT; bank++) {
        load_transposed(arena, &weights->banks[bank].router);
        load_transposed(arena, &weights->banks[bank].in);
        load_transposed(arena, &weights->banks[bank].out);
    }
    if (backward) {
        load_transposed(arena, &weights->query_up);
        load_transposed(arena, &weights->expansion);
    }
    return arena_check(arena, "a layer's weights", error) ? weights : NULL;
}

const HeadWeights *engine_head(Engine *engine, bool backward, GError **error) {
    HeadWeights *head = &engine->head;
    if (start_loading(engine, &head->arena)) {
        Matrix matrix = engine->model->head;
        int64_t step = engine->device->chunk_vocabulary;
        head->norm = load_scaled_norm(&head->arena, engine->model->final_norm, &engine->model->config,
                                      engine->model->config.logit_scale);
        head->tile_count = (int)divide_up(matrix.rows, step);
        head->tiles = arena_on_host(&head->arena, head->tile_count * sizeof *head->tiles);
        for (int tile = 0; tile < head->tile_count; tile++) {
            int64_t rows = MIN(step, matrix.rows - tile * step), padding = round_up(rows, 8) - rows;
            const Matrix parts[] = {matrix_rows(matrix, tile * step, rows), matrix_rows(matrix, 0, padding)};
            head->tiles[tile].weights = arena_pack(&head->arena, parts, padding ? 2 : 1, engine->type);
        }
    }
    for (int tile = 0; backward && tile < head->tile_count; tile++)
        load_transposed(&head->arena, &head->tiles[tile]);
    return arena_check(&head->arena, "the output projection", error) ? head : NULL;
}

void engine_note_use(Engine *engine, size_t activation_bytes) {
    size_t bytes = activation_bytes + engine->head.arena.bytes;
    for (int layer = 0; layer < engine->model->config.layers; layer++)
        bytes += engine->layers[layer].arena.bytes;
    engine->peak_bytes = MAX(engine->peak_bytes, bytes);
}
