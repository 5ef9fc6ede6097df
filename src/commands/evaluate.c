#include "base/log.h"
#include "cache/arm_list.h"
#include "cluster/cluster.h"
#include "commands/commands.h"
#include "commands/dictionaries.h"
#include "commands/held_out.h"
#include "commands/precision.h"
#include "commands/reuse.h"
#include "commands/verify.h"
#include "output/arm_results.h"
#include "output/span_rows.h"
#include "pass/probes.h"

static bool read_arms([[maybe_unused]] void *context, Run *run, Results *results, GString *state, GError **error) {
    GPtrArray *arms = run->arms = arm_list_parse(run->options->arms, &run->inputs.config, error);
    for (guint i = 0; arms && i < arms->len; i++) {
        const Arm *arm = arms->pdata[i];
        g_autofree char *hash = reuse_arm_hash(arm), *obstacle = arm_obstacle(arm);
        g_string_append(state, hash);
        if (obstacle && arms->len == 2)
            return fail_input(error, "--arms: %s is not available: %s", arm->name, obstacle);
        if (obstacle) {
            results_add_unavailable(results, arm->name, obstacle);
            g_ptr_array_remove_index(arms, i--);
            continue;
        }
        run->fits |= arm_needs_scales(arm);
    }
    if (arms && !run->fits) {
        options_note_unused(run->options, "fit-text", "no arm has scales to fit");
        options_note_unused(run->options, "fit-length", "no arm has scales to fit");
    }
    return arms && (!cluster_leads() || held_out_check_plans(run, error));
}

// On the first scored rows of the first span. The context is cut short, since one shot takes more memory.
static bool check_chunking(const Run *run, Results *results, GError **error) {
    enum { CONTEXT_MAX = 4096, CHUNK_ROWS = 256, CHUNKS_MIN = 4 };
    Window window = window_of(&run->inputs.sets[SET_SCORED], 0, run->options->scored);
    window = (Window){window.tokens, MIN(window.context, CONTEXT_MAX), MIN(window.scored, CHUNK_ROWS)};
    int64_t chunk_rows = MIN(CHUNK_ROWS, divide_up(window.context + window.scored, CHUNKS_MIN));
    double started = clock_seconds();
    Distance distance;
    JournalKey key = journal_root("chunking");
    if (!journal_read(key, &distance, sizeof distance) &&
        (!probe_chunking(&distance, run->engine, window, chunk_rows, error) ||
         !journal_put(key, &distance, sizeof distance, error)))
        return false;
    log_detail("chunked against one-shot logits: %.2f s", clock_seconds() - started);
    json_object_set_new(results->summary, "chunking",
                        json_pack("{sI sI so so}", "chunk_rows", (json_int_t)chunk_rows, "scored",
                                  (json_int_t)window.scored, "mean_kl", json_figure(distance.mean_kl), "max_logp_gap",
                                  json_figure(distance.largest_gap)));
    // What is not finite is left for the spans to explain.
    return !(distance.mean_kl > precision_noise(run)) ||
           fail_run(error, "chunked and one-shot logits differ by a KL of %.2g on %s, where rounding explains %.2g",
                    distance.mean_kl, run->binding.device->name, precision_noise(run));
}

static bool evaluate([[maybe_unused]] void *context, Run *run, Results *results, GError **error) {
    g_auto(Measurements) measurements =
        measurements_new(run->arms, &run->inputs.sets[SET_SCORED], run->options->scored);
    measurements.texts = run->texts;
    if ((run->options->smoke && !cluster_agree(!cluster_leads() || check_chunking(run, results, error), error)) ||
        !dictionaries_fit(run->arms, run, results, error) || !reuse_rows(&measurements, run, results, error) ||
        !verify_missing(&measurements, run, SET_SCORED, NULL, error))
        return false;
    g_autoptr(GArray) ends = splits_span_ends(run->options, NULL);
    results_add_measurements(results, "", &measurements, window_length(measurements.context, measurements.scored));
    results_add_differences(results, &measurements);
    results_add_span_rows(results, &measurements, ends);
    return true;
}

bool command_evaluate(Options *options, GError **error) {
    return run_job(options, (Job){.prepare = read_arms, .measure = evaluate, .extends = reuse_extends}, error);
}
