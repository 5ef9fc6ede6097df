#include "model/product.h"

#include "model/nf4.h"

WeightStorage weight_storage_named(const char *name) {
    return g_str_equal(name, "nf4")          ? STORAGE_NF4
           : g_str_equal(name, "nf4_double") ? STORAGE_NF4_DOUBLE
                                             : STORAGE_NATIVE;
}

static Matrix read_weights(Stack *stack, const Module *module, WeightStorage storage, NumberType type) {
    Matrix in = module->weights, out = in;
    if (!module->fp8.codes && storage == STORAGE_NATIVE)
        return in;
    if (module->fp8.codes)
        out.type = storage == STORAGE_NATIVE ? type : TYPE_F32;
    out.data = g_malloc(matrix_bytes(out));
    g_ptr_array_add(stack->decoded, out.data);
    if (module->fp8.codes)
        fp8_decode(in = out, &module->fp8);
    if (storage != STORAGE_NATIVE)
        nf4_round_trip(out, in, storage == STORAGE_NF4_DOUBLE);
    return out;
}

static void append(GArray *views, Matrix view) {
    g_array_append_val(views, view);
}

Stack product_read(const Product *product, WeightStorage storage, NumberType type) {
    Stack stack = {g_array_new(FALSE, FALSE, sizeof(Matrix)), g_array_new(FALSE, FALSE, sizeof(Matrix)),
                   g_ptr_array_new_with_free_func(g_free)};
    int64_t rows = 0;
    for (const Module *module = product->modules; module < product->modules + product->count; module++) {
        Matrix weights = read_weights(&stack, module, storage, type);
        int64_t roles = MAX(module->roles, 1), size = module->roles ? module->role_rows : weights.rows;
        for (int64_t role = 0; role < roles; role++)
            for (int64_t first = role * size; first < weights.rows; first += roles * size) {
                append(stack.weights, matrix_rows(weights, first, size));
                if (module->bias.data)
                    append(stack.biases, matrix_cols(module->bias, first, size));
            }
        rows += weights.rows;
    }
    if (rows % 8)
        append(stack.weights, matrix_rows(g_array_index(stack.weights, Matrix, 0), 0, 8 - rows % 8));
    return stack;
}

void stack_clear(Stack *stack) {
    g_clear_pointer(&stack->weights, g_array_unref);
    g_clear_pointer(&stack->biases, g_array_unref);
    g_clear_pointer(&stack->decoded, g_ptr_array_unref);
}

int64_t product_values(const Product *product) {
    int64_t values = 0;
    for (int i = 0; i < product->count; i++)
        values += product->modules[i].weights.rows * product->modules[i].weights.cols;
    return values;
}
