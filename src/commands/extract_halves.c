#include "commands/extract_halves.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "commands/choices.h"
#include "pass/two_halves.h"

static const char *const stack_names[READING_COUNT] = {"encoder", "decoder", "cross"};

static Half half_of(Reading reading) {
    return reading == READ_IN_ENCODER ? ENCODER : DECODER;
}

bool extract_halves_choose(GArray *stacks, const Run *run, GError **error) {
    const ModelConfig *config = &run->inputs.config;
    const int *counts = config->halves.layers;
    bool layers[LAYERS_MAX], heads[HEADS_MAX];
    if (!choices_read(layers, "layers", run->options->layers, MAX(counts[ENCODER], counts[DECODER]), error) ||
        !choices_read(heads, "heads", run->options->heads, config->heads, error))
        return false;
    int64_t length = run->inputs.sets[SET_SCORED].tokens->len;
    for (Reading reading = 0; reading < READING_COUNT; reading++) {
        LayerStack stack = layer_stack_new(stack_names[reading], length, length, reading == READ_IN_DECODER);
        stack.left_out_of_npz = reading == READ_ACROSS;
        layer_stack_choose_heads(&stack, heads, config->heads);
        stack.experts = config->banks[BANK_ROUTED].rule.experts;
        stack.chosen_experts = config->banks[BANK_ROUTED].rule.chosen;
        const bool *routed = config->routed + config_first_layer(config, half_of(reading));
        for (int layer = 0, routers = 0; layer < counts[half_of(reading)]; routers += routed[layer++]) {
            if (layers[layer])
                g_array_append_vals(stack.attention_layers, &(ChosenLayer){layer, layer, 0}, 1);
            if (layers[layer] && routed[layer] && reading != READ_ACROSS)
                g_array_append_vals(stack.router_layers, &(ChosenLayer){layer, routers, 0}, 1);
        }
        g_array_append_val(stacks, stack);
    }
    return true;
}

typedef struct {
    Extraction *extraction;
    const ModelConfig *config;
    Progress progress;
} Walk;

static LayerStack *stack_of(const Extraction *extraction, Reading reading) {
    return &g_array_index(extraction->stacks, LayerStack, reading);
}

static bool see_attention(void *context, Reading reading, int layer, Matrix queries, Matrix keys, Matrix bias,
                          GError **error) {
    Walk *walk = context;
    LayerAttention attention = {queries, keys, walk->config->head_size, walk->config->attention_scale, bias};
    return extraction_add_attention(walk->extraction, stack_of(walk->extraction, reading), layer, attention, error);
}

static bool see_layer(void *context, Half half, int layer, const Routing *routing, GError **error) {
    Walk *walk = context;
    LayerStack *stack = stack_of(walk->extraction, half == ENCODER ? READ_IN_ENCODER : READ_IN_DECODER);
    int done = config_first_layer(walk->config, half) + layer + 1;
    progress_update(&walk->progress, done);
    return (!routing || extraction_add_router(walk->extraction, stack, layer, *routing, error)) &&
           extraction_end_layer(walk->extraction, done, done == walk->progress.total, error);
}

bool extract_halves_walk(Extraction *extraction, GError **error) {
    Run *run = extraction->run;
    const ModelConfig *config = &run->inputs.config;
    const GArray *tokens = run->inputs.sets[SET_SCORED].tokens;
    Reading last = stack_of(extraction, READ_IN_DECODER)->attention_layers->len ? READ_IN_DECODER : READ_IN_ENCODER;
    const GArray *chosen = stack_of(extraction, last)->attention_layers;
    int layers = config_first_layer(config, half_of(last)) + chosen_layer(chosen, chosen->len - 1).number + 1;
    g_auto(TwoHalves) pass = two_halves_start(run->engine, tokens->len);
    int first;
    if (!cluster_agree(arena_check(&pass.arena, "the activations", error), error) ||
        !extraction_open(&first, extraction, pass.residual, pass.encoded, error))
        return false;
    Walk walk = {extraction, config, progress_start("extract", first, layers)};
    bool sound = two_halves_run(&pass, (const int32_t *)tokens->data, first, layers,
                                (Watcher){cluster_agree, see_attention, see_layer, &walk}, error);
    progress_end(&walk.progress);
    return sound;
}
