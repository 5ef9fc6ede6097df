#include "model/expert_tensors.h"

static void bind_one(Binder binder, BankTensors *bank, int expert, const char *prefix, int width) {
    const ExpertNames *names = &binder.config->family->names.experts;
    g_autofree char *full = g_strconcat(binder.prefix, prefix, ".", NULL);
    binder.prefix = full;
    binder_add_module(binder, &bank->in[expert], names->gate, width, binder.config->width, false);
    binder_add_module(binder, &bank->in[expert], names->up, width, binder.config->width, false);
    binder_add_module(binder, &bank->out[expert], names->down, binder.config->width, width, false);
}

// Gives each expert's product its [rows, cols] of the tensor.
static void share_out(Binder binder, Product *products, const char *name, int64_t rows, int64_t cols, bool transposed) {
    json_int_t count = binder.config->banks[BANK_ROUTED].rule.experts;
    Matrix all = binder_find(binder, name, "",
                             binder.config->family->names.experts.flat
                                 ? checkpoint_shape(count * rows, cols)
                                 : json_pack("[III]", count, (json_int_t)rows, (json_int_t)cols));
    all = matrix_dense(all.data, all.type, count * rows, cols);
    for (int expert = 0; all.data && expert < count; expert++)
        products[expert].modules[products[expert].count++] =
            (Module){.weights = matrix_rows(all, expert * rows, rows), .is_transposed = transposed};
}

static void bind_stacked(Binder binder, BankTensors *bank, int width) {
    const ExpertNames *names = &binder.config->family->names.experts;
    int model_width = binder.config->width;
    share_out(binder, bank->in, names->all_in[0], names->all_in[1] ? width : 2 * width, model_width, false);
    if (names->all_in[1])
        share_out(binder, bank->in, names->all_in[1], width, model_width, false);
    share_out(binder, bank->out, names->all_out, names->flat ? width : model_width, names->flat ? model_width : width,
              names->flat);
}

static void never_round(Product *products, int count) {
    for (Product *product = products; product < products + count; product++)
        for (int i = 0; i < product->count; i++)
            product->modules[i].is_never_rounded = true;
}

static void bind_routed(Binder binder, BankTensors *bank, BankShape shape) {
    const ExpertNames *names = &binder.config->family->names.experts;
    g_autofree char *stacked = g_strconcat(binder.prefix, names->all_out, NULL);
    binder_add_module(binder, &bank->router, names->router, bank->count, binder.config->width, false);
    if (!names->each || (names->all_out && checkpoint_has(binder.checkpoint, stacked)))
        bind_stacked(binder, bank, shape.width);
    else
        for (int expert = 0; expert < bank->count; expert++) {
            g_autofree char *prefix = g_strdup_printf("%s.%d", names->each, expert);
            bind_one(binder, bank, expert, prefix, shape.width);
        }
    never_round(&bank->router, !names->linear_router);
    never_round(bank->in, names->linear_experts ? 0 : bank->count);
    never_round(bank->out, names->linear_experts ? 0 : bank->count);
}

void expert_tensors_bind(BankTensors banks[BANK_COUNT], Binder binder) {
    const ExpertNames *names = &binder.config->family->names.experts;
    const BankShape *shapes = binder.config->banks;
    for (Bank bank = 0; bank < BANK_COUNT; bank++) {
        int count = shapes[bank].width ? shapes[bank].rule.experts : 0;
        banks[bank] = (BankTensors){.count = count, .in = g_new0(Product, count), .out = g_new0(Product, count)};
    }
    bind_routed(binder, &banks[BANK_ROUTED], shapes[BANK_ROUTED]);
    if (!banks[BANK_SHARED].count)
        return;
    binder_add_module(binder, &banks[BANK_SHARED].router, names->shared_gate, 1, binder.config->width, false);
    bind_one(binder, &banks[BANK_SHARED], 0, names->shared, shapes[BANK_SHARED].width);
}

void expert_tensors_clear(BankTensors banks[BANK_COUNT]) {
    for (Bank bank = 0; bank < BANK_COUNT; bank++) {
        g_free(banks[bank].in);
        g_free(banks[bank].out);
    }
}
