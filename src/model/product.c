#include "model/product.h"

#include <string.h>

#include "model/nf4.h"

WeightStorage weight_storage_named(const char *name) {
    return g_str_equal(name, "nf4")          ? STORAGE_NF4
           : g_str_equal(name, "nf4_double") ? STORAGE_NF4_DOUBLE
                                             : STORAGE_NATIVE;
}

static Matrix transposed(Stack *stack, Matrix in) {
    enum { SQUARE = 32 };
    Matrix out = matrix_dense(g_malloc(matrix_bytes(in)), in.type, in.cols, in.rows);
    g_ptr_array_add(stack->decoded, out.data);
#pragma omp parallel for collapse(2)
    for (int64_t top = 0; top < out.rows; top += SQUARE)
        for (int64_t left = 0; left < out.cols; left += SQUARE)
            for (int64_t row = top; row < MIN(top + SQUARE, out.rows); row++)
                for (int64_t col = left; col < MIN(left + SQUARE, out.cols); col++)
                    if (in.type == TYPE_F32)
                        memcpy(matrix_at(out, row, col), matrix_at(in, col, row), sizeof(float));
                    else
                        memcpy(matrix_at(out, row, col), matrix_at(in, col, row), sizeof(uint16_t));
    return out;
}

static WeightStorage storage_of(const Module *module, WeightStorage storage) {
    return module->is_never_rounded ? STORAGE_NATIVE : storage;
}

static bool is_coded(const Module *module) {
    return module->fp8.codes || module->codes.bytes;
}

static Matrix read_weights(Stack *stack, const Module *module, WeightStorage storage, NumberType type) {
    Matrix in = module->is_transposed ? transposed(stack, module->weights) : module->weights, out = in;
    storage = storage_of(module, storage);
    if (!is_coded(module) && storage == STORAGE_NATIVE)
        return in;
    if (is_coded(module))
        out.type = storage == STORAGE_NATIVE ? type : TYPE_F32;
    out.data = g_malloc(matrix_bytes(out));
    g_ptr_array_add(stack->decoded, out.data);
    if (module->fp8.codes)
        fp8_decode(in = out, &module->fp8);
    else if (module->codes.bytes)
        weight_codes_decode(in = out, module->codes);
    if (storage != STORAGE_NATIVE)
        nf4_round_trip(out, in, storage == STORAGE_NF4_DOUBLE);
    return out;
}

static void append(GArray *views, Matrix view) {
    g_array_append_val(views, view);
}

static void stack_product(Stack *stack, const Product *product, WeightStorage storage, NumberType type) {
    int64_t rows = 0;
    for (const Module *module = product->modules; module < product->modules + product->count; module++) {
        Matrix weights = read_weights(stack, module, storage, type);
        int64_t roles = MAX(module->roles, 1), size = module->roles ? module->role_rows : weights.rows;
        for (int64_t role = 0; role < roles; role++)
            for (int64_t first = role * size; first < weights.rows; first += roles * size) {
                append(stack->weights, matrix_rows(weights, first, size));
                if (module->bias.data)
                    append(stack->biases, matrix_cols(module->bias, first, size));
            }
        rows += weights.rows;
    }
    if (rows % 8 == 0)
        return;
    Matrix padding = matrix_rows(g_array_index(stack->weights, Matrix, 0), 0, 8 - rows % 8);
    padding.stride = 0; // there may be only one row to repeat
    append(stack->weights, padding);
    for (int64_t row = 0; row < padding.rows && stack->biases->len; row++)
        append(stack->biases, matrix_cols(g_array_index(stack->biases, Matrix, 0), 0, 1));
}

Stack product_read(const Product *product, WeightStorage storage, NumberType type) {
    Stack stack = {g_array_new(FALSE, FALSE, sizeof(Matrix)), g_array_new(FALSE, FALSE, sizeof(Matrix)),
                   g_ptr_array_new_with_free_func(g_free)};
    stack_product(&stack, product, storage, type);
    return stack;
}

void stack_clear(Stack *stack) {
    g_clear_pointer(&stack->weights, g_array_unref);
    g_clear_pointer(&stack->biases, g_array_unref);
    g_clear_pointer(&stack->decoded, g_ptr_array_unref);
}

static size_t stored_bytes(const Module *module) {
    return module->fp8.codes ? (size_t)(module->weights.rows * module->weights.cols) : matrix_bytes(module->weights);
}

ProductShape product_shape(const Product *product, WeightStorage storage) {
    ProductShape shape = {.has_bias = product->modules[0].bias.data != NULL, .is_bf16 = true};
    for (const Module *module = product->modules; module < product->modules + product->count; module++) {
        Matrix weights = module->weights;
        bool is_decoded = is_coded(module) || storage_of(module, storage) != STORAGE_NATIVE;
        shape.is_bf16 &= !is_coded(module) && weights.type == TYPE_BF16;
        shape.outputs += module->is_transposed ? weights.cols : weights.rows;
        shape.inputs = module->is_transposed ? weights.rows : weights.cols;
        shape.staging_bytes += stored_bytes(module) * (module->is_transposed ? 2 : 1) +
                               (is_decoded ? weights.rows * weights.cols * sizeof(float) : 0);
    }
    shape.outputs = round_up(shape.outputs, 8);
    return shape;
}

void product_let_go(const Product *product, const Checkpoint *checkpoint) {
    for (const Module *module = product->modules; module < product->modules + product->count; module++) {
        checkpoint_let_go(checkpoint, module->fp8.codes ? module->fp8.codes : module->weights.data,
                          stored_bytes(module));
        checkpoint_let_go(checkpoint, module->fp8.scales.data, matrix_bytes(module->fp8.scales));
        checkpoint_let_go(checkpoint, module->bias.data, matrix_bytes(module->bias));
    }
}
