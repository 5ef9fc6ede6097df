#include "pass/survey.h"

#include "pass/block.h"
#include "pass/bookmark.h"

bool survey_layers(Pass *pass, void (*visit)(void *context, int layer), void *context, Findings findings,
                   GError **error) {
    const ModelConfig *config = pass->config;
    g_autoptr(Arm) exact = arm_reference(config);
    DeviceArm reference = storage_add_arm(pass, exact);
    Matrix residual = pass_new_residual(pass);
    if (!pass_check(pass, error))
        return false;
    Bookmark mark = {journal_key(findings.key, "survey", 0), pass->device, {residual}, config->layers};
    g_autoptr(GBytes) notes = NULL;
    int first = (int)bookmark_load(mark, &notes).step;
    if (first && g_bytes_get_size(notes) == findings.bytes) {
        memcpy(findings.data, g_bytes_get_data(notes, NULL), findings.bytes);
    } else {
        first = 0;
        pass_embed(pass, residual);
    }
    for (int layer = first, last = config->cached_layers[config->cached_count - 1]; layer <= last; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        block_project(pass, weights, residual);
        if (config_layer_is_cached(config, layer))
            visit(context, layer);
        if (layer < last)
            block_finish(pass, weights, reference, residual, 0);
        pass_report(pass, (layer + 1.0) / (last + 1));
        if (layer < last && journal_is_due() &&
            (!bookmark_save(mark, (Place){.step = layer + 1}, &(Part){findings.data, findings.bytes}, 1, error) ||
             !journal_carry_on(error)))
            return false;
    }
    return device_finish(pass->device, error);
}
