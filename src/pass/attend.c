// The attention op on what an arm stores.
#include "pass/block_branch.h"

// For the rows from `start` on of the sample whose rows start at `first`.
static Attention attention_call(Pass *pass, const LayerWeights *layer, DeviceArm arm, int64_t first, int64_t start,
                                int64_t length) {
    bool exact = arm_is_exact(arm.arm, layer->index, SIDE_KEYS) && arm_is_exact(arm.arm, layer->index, SIDE_VALUES);
    Attention call = {.out = matrix_rows(pass->now.attended, first + start, length - start),
                      .queries = matrix_rows(pass->now.queries, first + start, length - start),
                      .log_sum_exp =
                          pass->now.log_sum_exp ? pass->now.log_sum_exp + (first + start) * pass->config->heads : NULL,
                      .start = start,
                      .head_size = config_query_size(pass->config),
                      .recent = exact ? 0 : arm.arm->spared.recent,
                      .window = pass->config->windows[layer->index],
                      .scale = pass->config->attention_scale};
    storage_read(&call, pass, arm, layer->index, first, length);
    storage_round_queries(&call, pass, arm);
    if (config_has_latent(pass->config))
        expansion_apply(&pass->expansion, &call, &layer->expansion);
    return call;
}

static void attend_packed(const Pass *pass, History *history, int layer, int64_t row) {
    Matrix out = matrix_rows(pass->now.attended, row, 1), queries = matrix_rows(pass->now.queries, row, 1);
    if (config_has_latent(pass->config))
        absorption_attend(&history->absorption, history->cache, layer, out, queries);
    else
        packed_cache_attend(history->cache, layer, out, queries);
}

void attend(Pass *pass, const LayerWeights *layer, DeviceArm arm, int64_t first_row) {
    for (int64_t sample = 0, first = 0; sample < pass->batch.count; first += batch_length(pass->batch, sample++)) {
        int64_t length = batch_length(pass->batch, sample), start = MAX(first_row - first, 0);
        if (pass->history)
            packed_cache_append(pass->history[sample].cache, layer->index,
                                matrix_rows(pass->now.exact[SIDE_KEYS], first, length),
                                matrix_rows(pass->now.exact[SIDE_VALUES], first, length));
        if (pass_origin(pass, sample) > 0) {
            attend_packed(pass, &pass->history[sample], layer->index, first);
        } else if (start < length) {
            Attention call = attention_call(pass, layer, arm, first, start, length);
            pass->device->ops.attention(pass->device, &call);
        }
    }
}

void attend_backward(Pass *pass, const LayerWeights *layer, DeviceArm arm, const AttentionGradients *gradients) {
    Attention call = attention_call(pass, layer, arm, 0, 0, pass->rows);
    call.recent = arm.arm->spared.recent;
    pass->device->ops.attention_backward(pass->device, &call, gradients);
}

Matrix block_exact_keys(Pass *pass, const LayerWeights *layer, DeviceArm exact) {
    return config_has_latent(pass->config) ? attention_call(pass, layer, exact, 0, 0, pass->rows).keys
                                           : pass->now.exact[SIDE_KEYS];
}
