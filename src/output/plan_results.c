#include "output/plan_results.h"

#include "analysis/plan_frontier.h"
#include "cache/plan.h"
#include "output/head_maps.h"
#include "output/sweep_results.h"

static json_t *describe_side(const Arm *plan, const Sweep *sweep, int cell) {
    g_autofree char *name = format_name(plan->formats[cell]);
    json_t *side = json_pack("{ss si}", "format", name, "bits", plan->formats[cell].bits);
    if (sweep_is_priced(sweep))
        json_object_update_new(side, json_pack("{sf sf}", "predicted_kl", sweep_predict_cell(sweep, plan, cell),
                                               "rival_kl", sweep_price(sweep, cell, SWEEP_RIVAL)->kl_all_reads));
    return side;
}

static json_t *describe_entry(const Arm *plan, const Sweep *sweep, Entry entry) {
    json_t *description = json_pack("{si si sf}", "layer", entry.layer, "head", entry.head, "mse_4bit",
                                    sweep_entry_mse(sweep, entry, MSE_AT_4));
    for (Side side = entry.first; side <= entry.last; side++)
        json_object_set_new(description, side_letter(side),
                            describe_side(plan, sweep, entry_cell(plan->config, entry, side)));
    return description;
}

static json_t *describe_frontier(const Sweep *sweep, int64_t length) {
    g_autoptr(GArray) plans = plan_frontier(sweep, length);
    json_t *described = json_array();
    for (guint i = 0; i < plans->len; i++) {
        PlanCost plan = g_array_index(plans, PlanCost, i);
        json_array_append_new(described, json_pack("{sf so}", "bits", plan.bits, "predicted_kl", json_figure(plan.kl)));
    }
    return described;
}

void results_add_plan(Results *results, const Arm *plan, const Sweep *sweep) {
    const ModelConfig *config = plan->config;
    memcpy(results_add_numbers(results, "/layers", ELEMENT_I32, "number in the model",
                               DIMENSIONS({"layer", config->cached_count})),
           config->cached_layers, config->cached_count * sizeof(int32_t));
    int32_t *bits =
        results_add_numbers(results, "/plan/bits", ELEMENT_I32, "bits per code",
                            DIMENSIONS({"layer", config->cached_count}, head_dimension(config), {"side", SIDE_COUNT}));
    for (int cell = 0; cell < cell_count(config); cell++)
        bits[cell_stored_number(config, cell)] = plan->formats[cell].bits;
    json_t *heads = json_array();
    g_autoptr(GArray) entries = entries_list(config);
    for (guint i = 0; i < entries->len; i++)
        json_array_append_new(heads, describe_entry(plan, sweep, g_array_index(entries, Entry, i)));
    json_object_set_new(results->summary, "heads", heads);
    if (config_has_latent(config))
        json_object_set_new(results->summary, "latent_parts", json_integer(config->latent.parts));
    if (sweep_is_priced(sweep)) {
        g_autofree char *rival = format_name(sweep_format(sweep, SWEEP_RIVAL));
        json_object_set_new(results->summary, "rival", json_string(rival));
        json_object_set_new(results->summary, "frontier",
                            describe_frontier(sweep, json_member_count(results->summary, "served_length")));
    }
    results_add_sensitivity_map(results, sweep);
    results_add_json(results, "bit_allocation.json", plan_bit_allocation(plan));
    results_add_json(results, "plan.json", plan_to_json(plan));
    if (plan->tables)
        results_add_file(results, "plan.safetensors", plan_tables_file(plan));
}

void results_add_budget(Results *results, Budget budget) {
    static const char *const keys[] = {[BUDGET_BITS] = "bits", [BUDGET_MEMORY] = "memory", [BUDGET_KL] = "max_kl"};
    json_object_set_new(results->summary, "budget",
                        json_pack("{sf sI}", keys[budget.kind], budget.limit, "batch", (json_int_t)budget.batch));
}
