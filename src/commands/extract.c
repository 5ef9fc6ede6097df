#include "base/log.h"
#include "cluster/cluster.h"
#include "commands/choices.h"
#include "commands/commands.h"
#include "commands/extract_halves.h"
#include "commands/not_finite.h"
#include "pass/block.h"

typedef struct {
    GArray *stacks; // of LayerStack
    double file_bytes;
} Extract;

// With experts, a layer without a cache may still have a router to show.
static bool read_layers(bool *chosen, const char *text, const ModelConfig *config, GError **error) {
    return config_has_experts(config) ? choices_read(chosen, "layers", text, config->layers, error)
                                      : choices_read_cached_layers(chosen, text, config, error);
}

static bool choose_stack(GArray *stacks, const Run *run, GError **error) {
    const ModelConfig *config = &run->inputs.config;
    bool layers[LAYERS_MAX], heads[HEADS_MAX];
    if (!read_layers(layers, run->options->layers, config, error) ||
        !choices_read(heads, "heads", run->options->heads, config->heads, error))
        return false;
    int64_t length = run->inputs.sets[SET_SCORED].tokens->len;
    LayerStack stack = layer_stack_new(NULL, length, length, true);
    stack.experts = config->banks[BANK_ROUTED].rule.experts;
    stack.chosen_experts = config->banks[BANK_ROUTED].rule.chosen;
    layer_stack_choose_heads(&stack, heads, config->heads);
    for (int layer = 0, routers = 0; layer < config->layers; routers += config->routed[layer++]) {
        if (layers[layer] && config_layer_is_cached(config, layer))
            g_array_append_vals(stack.attention_layers,
                                &(ChosenLayer){layer, config->cached_places[layer], config->windows[layer]}, 1);
        if (layers[layer] && config->routed[layer])
            g_array_append_vals(stack.router_layers, &(ChosenLayer){layer, routers, 0}, 1);
    }
    g_array_append_val(stacks, stack);
    return stack.attention_layers->len || stack.router_layers->len ||
           fail_input(error, "--layers has no layer with attention or experts");
}

static bool prepare(void *context, Run *run, [[maybe_unused]] Results *results, [[maybe_unused]] GString *state,
                    GError **error) {
    Extract *extract = context;
    if (!(run->inputs.config.family->has_encoder ? extract_halves_choose : choose_stack)(extract->stacks, run, error))
        return false;
    extract->file_bytes = extraction_announce(extract->stacks, run->options->npz);
    run->arms = g_ptr_array_new_with_free_func((GDestroyNotify)arm_free);
    g_ptr_array_add(run->arms, arm_reference(&run->inputs.config));
    run->is_one_pass = true;
    run->held_bytes = extraction_device_bytes(extract->stacks);
    return true;
}

static int last_number(const GArray *layers) {
    return layers->len ? chosen_layer(layers, layers->len - 1).number : -1;
}

static bool walk_decoder(Extraction *extraction, LayerStack *stack, GError **error) {
    Run *run = extraction->run;
    g_auto(Pass) pass = pass_start(run->engine, samples_batch(&run->inputs.sets[SET_SCORED], 0, 1), false);
    DeviceArm reference = storage_add_arm(&pass, run->arms->pdata[0]);
    Matrix residual = pass_new_residual(&pass);
    int first;
    if (!cluster_agree(pass_check(&pass, error), error) ||
        !extraction_open(&first, extraction, residual, (Matrix){0}, error))
        return false;
    if (first == 0)
        pass_embed(&pass, residual);
    int last_router = last_number(stack->router_layers), last = MAX(last_number(stack->attention_layers), last_router);
    Progress progress = progress_start("extract", first, last + 1);
    double matrix_seconds = 0;
    bool sound = true;
    for (int layer = first; layer <= last && sound; layer++) {
        const LayerWeights *weights = engine_layer(run->engine, layer, false, error);
        sound = cluster_agree(weights, error);
        if (!sound)
            break;
        block_project(&pass, weights, residual);
        LayerAttention attention = {.queries = pass.now.queries,
                                    .keys = block_exact_keys(&pass, weights, reference),
                                    .head_size = config_query_size(pass.config),
                                    .scale = pass.config->attention_scale};
        matrix_seconds -= clock_seconds();
        sound = extraction_add_attention(extraction, stack, layer, attention, error);
        matrix_seconds += clock_seconds();
        if (sound && (layer < last || layer == last_router))
            block_finish(&pass, weights, reference, residual, 0);
        sound = sound && extraction_add_router(extraction, stack, layer, pass.now.routing[BANK_ROUTED], error) &&
                extraction_end_layer(extraction, layer + 1, layer == last, error);
        progress_update(&progress, layer + 1);
    }
    progress_end(&progress);
    log_detail("extract: %.2f s, of which %.2f s for the attention matrices", clock_seconds() - progress.started,
               matrix_seconds);
    return sound;
}

static bool extract(void *context, Run *run, Results *results, GError **error) {
    Extract *job = context;
    g_auto(Extraction) extraction = {0};
    if (!extraction_start(&extraction, run, job->stacks, job->file_bytes, error))
        return false;
    if (run->inputs.config.family->has_encoder)
        return extract_halves_walk(&extraction, error) && extraction_finish(&extraction, results, error);
    if (walk_decoder(&extraction, &g_array_index(job->stacks, LayerStack, 0), error))
        return extraction_finish(&extraction, results, error);
    if (extraction.not_finite >= 0 && cluster_leads())
        not_finite_trace_back(run, samples_batch(&run->inputs.sets[SET_SCORED], 0, 1), extraction.not_finite, error);
    return false;
}

bool command_extract(Options *options, GError **error) {
    g_autoptr(GArray) stacks = g_array_new(FALSE, FALSE, sizeof(LayerStack));
    g_array_set_clear_func(stacks, layer_stack_clear);
    return run_job(options, (Job){.prepare = prepare, .measure = extract, .context = &(Extract){stacks, 0}}, error);
}
