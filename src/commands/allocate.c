#include <sys/stat.h>

#include "base/log.h"
#include "cluster/cluster.h"
#include "commands/budget_options.h"
#include "commands/commands.h"
#include "commands/delivery.h"
#include "commands/held_out.h"
#include "output/arm_results.h"
#include "output/claim.h"
#include "output/engine_results.h"
#include "output/plan_results.h"
#include "output/sweep_results.h"

static bool check_other_folder(const Options *options, GError **error) {
    struct stat in, out;
    bool same = options->out && stat(options->folder, &in) == 0 && stat(options->out, &out) == 0 &&
                in.st_dev == out.st_dev && in.st_ino == out.st_ino;
    return !same || fail_input(error, "--out is the sweep's own folder, which would be lost; choose another");
}

// Prices leave out flipped experts and errors that meet, so they can be several times too low. The sweep's own plan was
// measured, and tells by how much. An engine's safe setting has a margin of its own.
static void correct_limit(Budget *budget, const json_t *summary, const Options *options, Results *results) {
    const json_t *plan = json_array_get(json_object_get(summary, "arms"), 1);
    double ratio = fmax(json_member_number(plan, "mean_kl"), json_member_number(plan, "recall_kl")) /
                   json_member_number(plan, "predicted_kl");
    if (budget->kind != BUDGET_KL || options->seeks_safe || !isfinite(ratio) || ratio <= 1)
        return;
    budget->understatement = ratio;
    json_object_set_new(results->summary, "understatement", json_real(ratio));
    log_say("The sweep's plan measured %.2f times its predicted KL, so predictions count that much more.", ratio);
}

static bool solve(Results *results, ResultFolder *folder, const Options *options, GError **error) {
    double started = clock_seconds();
    g_autoptr(json_t) summary = folder_read_summary(options->folder, error);
    ModelConfig config = {0};
    g_auto(Sweep) sweep = {0};
    if (!summary || !check_other_folder(options, error) ||
        !sweep_read(&sweep, &config, options->folder, summary, error))
        return false;
    Budget budget;
    if (!budget_read(&budget, options, MAX(json_member_count(summary, "served_length"), 1), error))
        return false;
    correct_limit(&budget, summary, options, results);
    if (!budget_check_engine(&sweep, budget, error) || !budget_check(&sweep, budget, error))
        return false;
    g_autoptr(Arm) plan = budget_allocate(&sweep, budget);
    results_add_prediction(results, plan, budget.length, sweep_predict(&sweep, plan),
                           json_member_count(json_array_get(json_object_get(summary, "arms"), 0), "length"));
    results_add_budget(results, budget);
    results_add_plan(results, plan, &sweep);
    results_add_engines(results, &sweep, budget, plan, options->safe_kl);
    json_object_update_new(results->summary,
                           json_pack("{sO* sO* sO*}", "checkpoint", json_object_get(summary, "checkpoint"),
                                     "fp8_scales", json_object_get(summary, "fp8_scales"), FIT_MARKS,
                                     json_object_get(summary, FIT_MARKS)));
    const char *model = json_member_text(summary, "model", "");
    delivery_describe(
        results, options, started,
        json_pack("{ss sO* ss}", "model", model, "revision", json_object_get(summary, "revision"), "device", "cpu"));
    g_autofree char *text = json_file_text(summary);
    g_autoptr(GString) state = g_string_new(text);
    if (!cluster_leads())
        return true;
    delivery_name(folder, options, model, state);
    return folder_claim(folder, options->force, error);
}

bool command_allocate(Options *options, GError **error) {
    g_auto(Results) results = results_new();
    g_auto(ResultFolder) folder = {0};
    if (!cluster_agree(solve(&results, &folder, options, error), error))
        return false;
    delivery_share(&folder);
    return delivery_finish(&folder, &results, NULL, error);
}
