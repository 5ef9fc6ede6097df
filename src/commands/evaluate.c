#include "cache/arm_list.h"
#include "cache/plan.h"
#include "commands/commands.h"
#include "commands/dictionaries.h"
#include "commands/verify.h"
#include "output/arm_results.h"
#include "output/span_ends.h"

static bool read_arms(void *context, Run *run, Results *results, GString *state, GError **error) {
    GPtrArray *arms = *(GPtrArray **)context = arm_list_parse(run->options->arms, &run->inputs.config, error);
    for (guint i = 0; arms && i < arms->len; i++) {
        const Arm *arm = arms->pdata[i];
        g_autoptr(json_t) plan = plan_to_json(arm);
        g_autofree char *text = json_dumps(plan, 0), *obstacle = arm_obstacle(arm);
        g_string_append(state, text);
        if (arm->tables)
            g_string_append_len(state, g_bytes_get_data(arm->tables, NULL), (gssize)g_bytes_get_size(arm->tables));
        if (obstacle && arms->len == 2)
            return fail_input(error, "--arms: %s is not available: %s", arm->name, obstacle);
        if (obstacle) {
            results_add_unavailable(results, arm->name, obstacle);
            g_ptr_array_remove_index(arms, i--);
        }
    }
    return arms != NULL;
}

static bool evaluate(void *context, Run *run, Results *results, GError **error) {
    g_auto(Measurements) measurements = {0};
    if (!dictionaries_fit(*(GPtrArray **)context, run, results, error) ||
        !verify_arms(&measurements, run, SET_SCORED, *(GPtrArray **)context, NULL, error))
        return false;
    results_add_measurements(results, "", &measurements, window_length(measurements.context, measurements.scored));
    results_add_span_rows(results, &measurements);
    g_autoptr(GArray) ends = splits_span_ends(run->options, NULL);
    results_add_span_ends(results, ends);
    return true;
}

bool command_evaluate(Options *options, GError **error) {
    g_autoptr(GPtrArray) arms = NULL;
    return run_job(options, (Job){read_arms, evaluate, &arms}, error);
}
