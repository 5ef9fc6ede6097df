#include "model/rounded_model.h"

#include <string.h>

static int64_t values_of(Matrix matrix) {
    return matrix.rows * matrix.cols;
}

static void *keep(RoundedModel *rounded, void *memory) {
    g_ptr_array_add(rounded->memory, memory);
    return memory;
}

static void count(RoundedModel *rounded, Matrix tensor, WeightType type) {
    rounded->size.values += values_of(tensor);
    rounded->size.bytes += (int64_t)weight_codes_bytes(type, values_of(tensor));
}

static void count_norm(RoundedModel *rounded, NormTensors norm) {
    count(rounded, norm.weight, WEIGHT_F32);
    count(rounded, norm.bias, WEIGHT_F32);
}

static void plan_module(RoundedModel *rounded, Module *module, MatrixRole role, int layer) {
    int64_t inputs = module->is_transposed ? module->weights.rows : module->weights.cols;
    module->codes.type = weight_format_choose(rounded->format, &rounded->model.config, role, layer, inputs);
    rounded->size.matrices[module->codes.type]++;
    count(rounded, module->weights, module->codes.type);
    count(rounded, module->bias, WEIGHT_F32);
    g_ptr_array_add(rounded->modules, module);
}

static void plan_product(RoundedModel *rounded, Product *product, MatrixRole role, int layer) {
    for (int i = 0; i < product->count; i++)
        plan_module(rounded, &product->modules[i], role, layer);
}

// The first module holds the values if it is alone, or a DeltaNet's.
static MatrixRole mixer_role(const ModelConfig *config, int layer, int module, int modules) {
    if (modules == 1 || !config_layer_is_cached(config, layer))
        return module == 0 ? ROLE_VALUE : ROLE_OTHER;
    return config_has_latent(config) || module == 0 ? ROLE_OTHER : module == 1 ? ROLE_KEY : ROLE_VALUE;
}

static void plan_bank(RoundedModel *rounded, BankTensors *bank, int layer) {
    bank->in = keep(rounded, g_memdup2(bank->in, bank->count * sizeof *bank->in));
    bank->out = keep(rounded, g_memdup2(bank->out, bank->count * sizeof *bank->out));
    plan_product(rounded, &bank->router, ROLE_ROUTER, layer);
    for (int expert = 0; expert < bank->count; expert++) {
        plan_product(rounded, &bank->in[expert], ROLE_OTHER, layer);
        plan_product(rounded, &bank->out[expert], ROLE_DOWN, layer);
    }
}

static void plan_layer(RoundedModel *rounded, int index) {
    const ModelConfig *config = &rounded->model.config;
    LayerTensors *layer = &rounded->model.layers[index];
    BranchTensors *mixer = &layer->branches[BRANCH_MIXER], *mlp = &layer->branches[BRANCH_MLP];
    for (int i = 0; i < mixer->in.count; i++)
        plan_module(rounded, &mixer->in.modules[i], mixer_role(config, index, i, mixer->in.count), index);
    plan_product(rounded, &mixer->out, config_layer_is_cached(config, index) ? ROLE_ATTENTION_OUT : ROLE_OTHER, index);
    plan_product(rounded, &layer->query_up, ROLE_OTHER, index);
    plan_product(rounded, &layer->expansion, ROLE_OTHER, index);
    plan_product(rounded, &mlp->in, ROLE_OTHER, index);
    plan_product(rounded, &mlp->out, ROLE_DOWN, index);
    for (Bank bank = 0; bank < BANK_COUNT; bank++)
        plan_bank(rounded, &layer->banks[bank], index);
    for (Branch branch = 0; branch < BRANCH_COUNT; branch++) {
        count_norm(rounded, layer->branches[branch].norm);
        count_norm(rounded, layer->branches[branch].post_norm);
    }
    count_norm(rounded, layer->query_norm);
    count_norm(rounded, layer->key_norm);
    const Matrix others[] = {layer->delta.filter, layer->delta.decay_log, layer->delta.decay_bias,
                             layer->delta.norm_weight};
    for (size_t i = 0; i < G_N_ELEMENTS(others); i++)
        count(rounded, others[i], WEIGHT_F32);
}

// A checkpoint may hold a tied matrix twice.
static bool is_tied(const Model *model) {
    Matrix head = model->head, embedding = model->embedding;
    return head.data == embedding.data || (model->config.tied_head && head.type == embedding.type &&
                                           memcmp(head.data, embedding.data, matrix_bytes(head)) == 0);
}

RoundedModel *rounded_model_new(const Model *source, const WeightFormat *format) {
    RoundedModel *rounded = g_new(RoundedModel, 1);
    *rounded = (RoundedModel){.format = format,
                              .model = *source,
                              .embedding.weights = source->embedding,
                              .modules = g_ptr_array_new(),
                              .memory = g_ptr_array_new_with_free_func(g_free)};
    rounded->model.layers = keep(rounded, g_memdup2(source->layers, source->config.layers * sizeof *source->layers));
    bool tied = is_tied(source), has_head = !tied || source->config.family->gguf.needs_head;
    plan_module(rounded, &rounded->embedding, has_head ? ROLE_OTHER : ROLE_HEAD, 0);
    if (has_head) {
        rounded->head.weights = source->head;
        plan_module(rounded, &rounded->head, ROLE_HEAD, 0);
    }
    count_norm(rounded, source->final_norm);
    for (int layer = 0; layer < source->config.layers; layer++)
        plan_layer(rounded, layer);
    rounded->size.parameters = rounded->size.values - (tied ? values_of(rounded->head.weights) : 0);
    return rounded;
}

uint8_t *module_encode(const Module *module) {
    Product alone = {{*module}, 1};
    alone.modules[0].roles = 0;
    g_auto(Stack) stack = product_read(&alone, STORAGE_NATIVE, TYPE_F32);
    uint8_t *bytes = g_malloc(weight_codes_bytes(module->codes.type, values_of(module->weights)));
    weight_codes_encode(bytes, module->codes.type, g_array_index(stack.weights, Matrix, 0));
    return bytes;
}

// Passes read these two matrices in place.
static Matrix decoded(RoundedModel *rounded, const Module *module) {
    Matrix matrix = module->weights;
    if (module->codes.bytes) {
        matrix.data = keep(rounded, g_malloc(matrix_bytes(matrix)));
        weight_codes_decode(matrix, module->codes);
    }
    return matrix;
}

void rounded_model_encode(RoundedModel *rounded) {
    for (guint i = 0; i < rounded->modules->len; i++) {
        Module *module = rounded->modules->pdata[i];
        if (module->codes.type == WEIGHT_F32)
            continue;
        module->codes.bytes = keep(rounded, module_encode(module));
        Matrix shape = module->weights;
        module->weights = module->is_transposed ? matrix_dense(NULL, TYPE_F32, shape.cols, shape.rows)
                                                : matrix_dense(NULL, TYPE_F32, shape.rows, shape.cols);
        module->is_transposed = false;
        module->fp8 = (Fp8Weights){0};
    }
    rounded->model.embedding = decoded(rounded, &rounded->embedding);
    rounded->model.head = rounded->head.weights.rows ? decoded(rounded, &rounded->head) : rounded->model.embedding;
}

void rounded_model_free(RoundedModel *rounded) {
    g_ptr_array_unref(rounded->modules);
    g_ptr_array_unref(rounded->memory);
    g_free(rounded);
}
