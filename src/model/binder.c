#include "model/binder.h"

Matrix binder_find(Binder binder, const char *name, const char *suffix, json_t *shape) {
    g_autofree char *full = g_strconcat(binder.prefix, name, suffix, NULL);
    Matrix view = {0};
    if (!*binder.error)
        checkpoint_shaped_tensor(binder.checkpoint, &view, full, shape, binder.error);
    json_decref(shape);
    return view;
}

void binder_add_module(Binder binder, Product *product, const char *name, int64_t rows, int64_t cols, bool with_bias) {
    if (!name || *binder.error)
        return;
    Module *module = &product->modules[product->count++];
    g_autofree char *full = g_strconcat(binder.prefix, name, ".weight", NULL);
    module->weights = matrix_dense(NULL, TYPE_F32, rows, cols);
    if (fp8_is_used(binder.checkpoint, full))
        fp8_find(&module->fp8, binder.checkpoint, full, rows, cols, binder.config->fp8_block, binder.error);
    else
        checkpoint_tensor(binder.checkpoint, &module->weights, full, rows, cols, binder.error);
    if (with_bias)
        module->bias = binder_find(binder, name, ".bias", checkpoint_shape(0, rows));
}
