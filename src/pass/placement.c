#include "pass/placement.h"

enum { ALIGNMENT = 256 };

typedef struct {
    Device *loader;
    const Model *model;
    NumberType type;
    char *block;
    bool fills, is_gpu;
    Placement made;
} Placer;

static void *take(Placer *placer, size_t bytes) {
    char *place = placer->block ? placer->block + placer->made.bytes : NULL;
    placer->made.bytes += round_up(bytes, ALIGNMENT);
    return place;
}

static Weights take_weights(Placer *placer, NumberType type, int64_t outputs, int64_t inputs, int groups) {
    Matrix shape = matrix_dense(NULL, type, outputs, inputs);
    placer->loader->landing = NULL;
    Weights weights = placer->loader->ops.pack_groups(placer->loader, &shape, 1, type, 1);
    weights.groups = groups;
    weights.data = take(placer, groups * weights.group_bytes);
    return weights;
}

static void fill_group(const Placer *placer, Weights weights, int group, const Matrix *parts, guint count) {
    placer->loader->landing = (char *)weights.data + group * weights.group_bytes;
    placer->loader->ops.pack_groups(placer->loader, parts, (int)count, weights.type, 1);
}

// The values of all parts in a row, each plus `shift` and times `scale`.
static void fill_values(const Placer *placer, float *place, const Matrix *parts, guint count, float shift,
                        float scale) {
    g_autoptr(GArray) values = g_array_new(FALSE, FALSE, sizeof(float));
    for (const Matrix *part = parts; part < parts + count; part++)
        for (int64_t i = 0; i < part->rows * part->cols; i++) {
            float value = (number_load(part->data, part->type, i) + shift) * scale;
            g_array_append_val(values, value);
        }
    placer->loader->ops.upload(placer->loader, place, values->data, values->len * sizeof(float));
}

// NULL for a tensor that the model lacks.
static const float *place_values(Placer *placer, Matrix tensor, float shift, float scale) {
    float *place = tensor.data ? take(placer, tensor.rows * tensor.cols * sizeof *place) : NULL;
    if (place && placer->fills) {
        fill_values(placer, place, &tensor, 1, shift, scale);
        checkpoint_let_go(placer->model->checkpoint, tensor.data, matrix_bytes(tensor));
    }
    return place;
}

static const float *place_vector(Placer *placer, Matrix tensor) {
    return place_values(placer, tensor, 0, 1);
}

static Norm place_scaled_norm(Placer *placer, NormTensors tensors, float scale) {
    const ModelConfig *config = &placer->model->config;
    Norm norm = {.epsilon = config->norm_epsilon, .centred = config->family->centred_norms};
    norm.weight = place_values(placer, tensors.weight, config->family->norms_add_one ? 1 : 0, scale);
    norm.bias = place_values(placer, tensors.bias, 0, scale);
    return norm;
}

static Norm place_norm(Placer *placer, NormTensors tensors) {
    return place_scaled_norm(placer, tensors, 1);
}

// For f32, a CPU keeps a checkpoint's bf16 as it is and widens it in each product: the same sums from half the bytes.
static NumberType kept_type(const Placer *placer, const Product *products, int count, NumberType type) {
    bool keeps_bf16 = type == TYPE_F32 && !placer->is_gpu;
    for (int group = 0; keeps_bf16 && group < count; group++)
        keeps_bf16 = product_shape(&products[group], placer->model->config.storage).is_bf16;
    return keeps_bf16 ? TYPE_BF16 : type;
}

// One product at a time is read, so that a layer of many experts passes through little host memory.
static Linear place_products(Placer *placer, const Product *products, int count, NumberType type) {
    if (!count || !products->count)
        return (Linear){0};
    WeightStorage storage = placer->model->config.storage;
    ProductShape shape = product_shape(products, storage);
    Weights weights =
        take_weights(placer, kept_type(placer, products, count, type), shape.outputs, shape.inputs, count);
    float *biases = shape.has_bias ? take(placer, count * shape.outputs * sizeof *biases) : NULL;
    placer->made.staging_bytes = MAX(placer->made.staging_bytes, shape.staging_bytes);
    for (int group = 0; placer->fills && group < count; group++) {
        g_auto(Stack) stack = product_read(&products[group], storage, type);
        fill_group(placer, weights, group, (const Matrix *)stack.weights->data, stack.weights->len);
        if (biases)
            fill_values(placer, biases + group * shape.outputs, (const Matrix *)stack.biases->data, stack.biases->len,
                        0, 1);
        product_let_go(&products[group], placer->model->checkpoint);
    }
    return (Linear){.weights = weights, .bias = biases};
}

static Linear place_linear(Placer *placer, const Product *product) {
    return place_products(placer, product, 1, placer->type);
}

static void place_branch(Placer *placer, BranchWeights *branch, const BranchTensors *tensors) {
    branch->norm = place_norm(placer, tensors->norm);
    branch->post_norm = place_norm(placer, tensors->post_norm);
    branch->in = place_linear(placer, &tensors->in);
    branch->out = place_linear(placer, &tensors->out);
}

static void place_bank(Placer *placer, BankWeights *bank, const BankTensors *tensors) {
    bank->router = place_products(placer, &tensors->router, 1, TYPE_F32);
    bank->in = place_products(placer, tensors->in, tensors->count, placer->type);
    bank->out = place_products(placer, tensors->out, tensors->count, placer->type);
}

static void place_layer(Placer *placer, LayerWeights *weights, int index) {
    const LayerTensors *tensors = &placer->model->layers[index];
    weights->index = index;
    for (Branch branch = 0; branch < BRANCH_COUNT; branch++)
        place_branch(placer, &weights->branches[branch], &tensors->branches[branch]);
    place_branch(placer, &weights->cross, &tensors->cross);
    weights->cross_keys = place_linear(placer, &tensors->cross_keys);
    for (Bank bank = 0; bank < BANK_COUNT; bank++)
        place_bank(placer, &weights->banks[bank], &tensors->banks[bank]);
    weights->query_norm = place_norm(placer, tensors->query_norm).weight;
    weights->key_norm = place_norm(placer, tensors->key_norm).weight;
    weights->query_up = place_linear(placer, &tensors->query_up);
    weights->expansion = place_linear(placer, &tensors->expansion);
    weights->delta = placer->model->config.delta;
    weights->delta.filter = place_vector(placer, tensors->delta.filter);
    weights->delta.decay_log = place_vector(placer, tensors->delta.decay_log);
    weights->delta.decay_bias = place_vector(placer, tensors->delta.decay_bias);
    weights->delta.norm_weight = place_vector(placer, tensors->delta.norm_weight);
}

static void place_head(Placer *placer, HeadWeights *head, int64_t tile_rows) {
    const Model *model = placer->model;
    head->norm = place_scaled_norm(placer, model->final_norm, model->config.logit_scale);
    for (int64_t tile = 0; tile < head->tile_count; tile++) {
        Matrix rows = matrix_rows(model->head, tile * tile_rows, MIN(tile_rows, model->head.rows - tile * tile_rows));
        Product product = {.modules = {{.weights = rows, .is_never_rounded = true}}, .count = 1};
        head->tiles[tile] = place_linear(placer, &product);
    }
}

static void place_transposed(Placer *placer, Linear *linear) {
    Device *loader = placer->loader;
    if (!linear->weights.outputs)
        return;
    loader->landing = NULL;
    linear->transposed = loader->ops.transpose(loader, &linear->weights);
    if (linear->transposed.is_view)
        return;
    loader->landing = linear->transposed.data =
        take(placer, linear->transposed.groups * linear->transposed.group_bytes);
    if (placer->fills)
        loader->ops.transpose(loader, &linear->weights);
}

static void place_transposed_layer(Placer *placer, LayerWeights *weights) {
    for (BranchWeights *branch = weights->branches; branch < weights->branches + BRANCH_COUNT; branch++) {
        place_transposed(placer, &branch->in);
        place_transposed(placer, &branch->out);
    }
    for (BankWeights *bank = weights->banks; bank < weights->banks + BANK_COUNT; bank++) {
        place_transposed(placer, &bank->router);
        place_transposed(placer, &bank->in);
        place_transposed(placer, &bank->out);
    }
    place_transposed(placer, &weights->query_up);
    place_transposed(placer, &weights->expansion);
}

Placement placement_make(Engine *engine, int part, Copy copy, char *block, bool fills) {
    static GMutex loader_lock; // two engines may be loading through one device
    Placer placer = {engine->device->loader, engine->model, engine->type, block, fills, engine->device->is_gpu, {}};
    bool is_head = part == engine->model->config.layers;
    g_mutex_lock(&loader_lock);
    if (copy == COPY_FORWARD && is_head)
        place_head(&placer, &engine->head, engine->device->chunk_vocabulary);
    else if (copy == COPY_FORWARD)
        place_layer(&placer, &engine->layers[part], part);
    else if (is_head)
        for (int tile = 0; tile < engine->head.tile_count; tile++)
            place_transposed(&placer, &engine->head.tiles[tile]);
    else
        place_transposed_layer(&placer, &engine->layers[part]);
    placer.made.failure = fills ? placer.loader->ops.finish(placer.loader) : NULL;
    g_mutex_unlock(&loader_lock);
    return placer.made;
}
