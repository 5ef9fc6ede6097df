// A mixture of experts as a layer's branch. It takes `expert_rows` at a time, so that each expert gets enough of them.
#include "pass/block_branch.h"

#define FOR_BANKS(bank) for (Bank bank = 0; (bank) < BANK_COUNT && pass->config->banks[bank].width; (bank)++)

static Routing routing_at(const Pass *pass, Bank bank, int64_t first, int64_t count) {
    return routing_rows(pass->now.routing[bank], pass->config->banks[bank], first, count);
}

// The routers read the norm before it is rounded: a flipped choice moves the output far more than rounding does.
static void norm_and_route(Pass *pass, const LayerWeights *layer, Matrix normed, Matrix x, int64_t first) {
    Device *device = pass->device;
    for (int64_t row = 0; row < x.rows; row += pass->chunk_rows) {
        int64_t count = MIN(pass->chunk_rows, x.rows - row);
        Matrix wide = matrix_rows(pass->wide_normed, 0, count);
        device->ops.norm(device, wide, matrix_rows(x, row, count), &layer->branches[BRANCH_EXPERTS].norm);
        device->ops.convert(device, matrix_rows(normed, row, count), wide);
        FOR_BANKS(bank)
            mixture_route(&pass->mixtures[bank], routing_at(pass, bank, first + row, count), wide, &layer->banks[bank]);
    }
}

void experts_add(Pass *pass, const LayerWeights *layer, Matrix residual, Matrix input, int64_t first_row) {
    for (int64_t first = first_row; first < pass->rows; first += pass->expert_rows) {
        int64_t count = MIN(pass->expert_rows, pass->rows - first);
        Matrix x = matrix_rows(residual, first, count), normed = matrix_rows(pass->expert_normed, 0, count);
        norm_and_route(pass, layer, normed, matrix_rows(input, first, count), first);
        FOR_BANKS(bank)
            mixture_add(&pass->mixtures[bank], x, normed, routing_at(pass, bank, first, count), &layer->banks[bank]);
    }
}

void experts_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients, Matrix given) {
    for (int64_t first = 0; first < pass->rows; first += pass->expert_rows) {
        int64_t count = MIN(pass->expert_rows, pass->rows - first);
        Matrix residual = matrix_rows(gradients->residual, first, count);
        Matrix normed = matrix_rows(gradients->expert_normed, 0, count);
        FOR_BANKS(bank)
            mixture_backward(&pass->mixtures[bank], normed, matrix_rows(given, first, count),
                             routing_at(pass, bank, first, count), &layer->banks[bank], bank > 0);
        pass->device->ops.norm_backward(pass->device, residual, normed,
                                        matrix_rows(pass->now.inputs[BRANCH_EXPERTS], first, count),
                                        &layer->branches[BRANCH_EXPERTS].norm, true);
    }
}
