#include "pass/survey.h"

#include "pass/block.h"

bool survey_layers(Pass *pass, void (*visit)(void *context, int layer), void *context, GError **error) {
    const ModelConfig *config = pass->config;
    g_autoptr(Arm) exact = arm_reference(config);
    DeviceArm reference = storage_add_arm(pass, exact);
    Matrix residual = pass_new_residual(pass);
    if (!pass_check(pass, error))
        return false;
    pass_embed(pass, residual);
    for (int layer = 0, last = config->cached_layers[config->cached_count - 1]; layer <= last; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        block_project(pass, weights, residual);
        if (config_layer_is_cached(config, layer))
            visit(context, layer);
        if (layer < last)
            block_finish(pass, weights, reference, residual, 0);
        pass_report(pass, (layer + 1.0) / (last + 1));
    }
    return device_finish(pass->device, error);
}
