#include "output/plan_results.h"

#include "cache/plan.h"
#include "output/sweep_results.h"

static json_t *describe_side(const Arm *plan, const Sweep *sweep, int cell) {
    g_autofree char *name = format_name(plan->formats[cell]);
    json_t *side = json_pack("{ss si}", "format", name, "bits", plan->formats[cell].bits);
    if (sweep_is_priced(sweep))
        json_object_update_new(side, json_pack("{sf sf}", "predicted_kl", sweep_predict_cell(sweep, plan, cell),
                                               "rival_kl", sweep_price(sweep, cell, SWEEP_RIVAL)->kl_all_reads));
    return side;
}

void results_add_plan(Results *results, const Arm *plan, const Sweep *sweep) {
    const ModelConfig *config = plan->config;
    memcpy(results_add_numbers(results, "/layers", ELEMENT_I32, "number in the model",
                               DIMENSIONS({"layer", config->cached_count})),
           config->cached_layers, config->cached_count * sizeof(int32_t));
    int32_t *bits = results_add_numbers(
        results, "/plan/bits", ELEMENT_I32, "bits per code",
        DIMENSIONS({"layer", config->cached_count}, {"head", config->kv_heads}, {"side", SIDE_COUNT}));
    json_t *allocation = json_object(), *heads = json_array();
    for (int layer = 0; layer < config->layers; layer++)
        for (int head = 0; config_layer_is_cached(config, layer) && head < config->kv_heads; head++) {
            int keys = cell_number(config, (Cell){layer, SIDE_KEYS, head}),
                values = cell_number(config, (Cell){layer, SIDE_VALUES, head});
            int key_bits = *bits++ = plan->formats[keys].bits, value_bits = *bits++ = plan->formats[values].bits;
            head_map_set(allocation, layer, head,
                         key_bits == value_bits ? json_integer(key_bits)
                                                : json_pack("{si si}", "k", key_bits, "v", value_bits));
            json_array_append_new(heads,
                                  json_pack("{si si sf so so}", "layer", layer, "head", head, "mse_4bit",
                                            sweep_head_mse(sweep, layer, head, MSE_AT_4), "k",
                                            describe_side(plan, sweep, keys), "v", describe_side(plan, sweep, values)));
        }
    json_object_set_new(results->summary, "heads", heads);
    if (sweep_is_priced(sweep)) {
        g_autofree char *rival = format_name(sweep_format(sweep, SWEEP_RIVAL));
        json_object_set_new(results->summary, "rival", json_string(rival));
    }
    results_add_sensitivity_map(results, sweep);
    results_add_json(results, "bit_allocation.json", allocation);
    results_add_json(results, "plan.json", plan_to_json(plan));
    if (plan->tables)
        results_add_file(results, "plan.safetensors", plan_tables_file(plan));
}

void results_add_budget(Results *results, Budget budget) {
    static const char *const keys[] = {[BUDGET_BITS] = "bits", [BUDGET_MEMORY] = "memory", [BUDGET_KL] = "max_kl"};
    json_object_set_new(results->summary, "budget",
                        json_pack("{sf sI}", keys[budget.kind], budget.limit, "batch", (json_int_t)budget.batch));
}
