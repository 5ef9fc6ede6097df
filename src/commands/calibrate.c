#include "commands/budget_options.h"
#include "commands/choices.h"
#include "commands/commands.h"
#include "commands/held_out.h"
#include "commands/sweeps.h"
#include "commands/tuning.h"
#include "commands/verify.h"
#include "output/arm_results.h"
#include "output/engine_results.h"
#include "output/plan_results.h"
#include "output/sweep_results.h"

typedef struct {
    Sweep sweep;
    Budget budget;
    double nearest_kl; // that a plan holds, if none holds --max-kl
    bool exact_layers[LAYERS_MAX];
} Calibration;

static GArray *read_formats(const Run *run, Results *results, GError **error) {
    g_autoptr(GArray) formats = format_list_parse(run->options->formats, error);
    for (guint i = 0; formats && i < formats->len; i++) {
        Format format = g_array_index(formats, Format, i);
        g_autofree char *name = format_name(format),
                        *obstacle = format_obstacle(format, run->inputs.config.head_size, false);
        if (!format_check_recent(format, run->options->recent, error)) {
            g_clear_pointer(&formats, g_array_unref);
        } else if (obstacle && formats->len == 1) {
            error_set(error, EXIT_BAD_INPUT, "%s is not available: %s", name, obstacle);
            g_clear_pointer(&formats, g_array_unref);
        } else if (obstacle) {
            results_add_unavailable(results, name, obstacle);
            g_array_remove_index(formats, i--);
        }
    }
    if (!formats)
        g_prefix_error(error, "--formats: ");
    return g_steal_pointer(&formats);
}

static void add_rival(GPtrArray *arms, const Sweep *sweep, int index, Spared spared) {
    Format format = sweep_format(sweep, index);
    g_autofree char *plain = format_name(format);
    g_autoptr(GString) name = g_string_new(plain);
    if (spared.sinks)
        g_string_append_printf(name, "+sinks%d", spared.sinks);
    if (spared.recent)
        g_string_append_printf(name, "+recent%d", spared.recent);
    Arm *rival = arm_uniform(name->str, sweep->config, format, format);
    rival->spared = spared;
    g_ptr_array_add(arms, rival);
}

// Eight bits are not safe on every model, so an engine's usual setting is measured too.
static void add_usual_setting(GPtrArray *arms, const Arm *plan, const Sweep *sweep, Budget budget) {
    g_auto(Frontier) frontier = frontier_of(budget.engine, sweep, budget.length);
    g_autoptr(Arm) usual = offer_arm(&frontier.usual, sweep);
    if (g_strcmp0(usual->setting, plan->setting) != 0)
        g_ptr_array_add(arms, g_steal_pointer(&usual));
}

static GPtrArray *with_rivals(Arm *plan, const Sweep *sweep, Budget budget) {
    GPtrArray *arms = arm_list_new();
    g_ptr_array_add(arms, arm_reference(sweep->config));
    g_ptr_array_add(arms, plan);
    if (budget.engine) {
        add_usual_setting(arms, plan, sweep, budget);
        return arms;
    }
    add_rival(arms, sweep, sweep_is_priced(sweep) ? SWEEP_RIVAL : MSE_AT_4, (Spared){0});
    if (!sweep_is_priced(sweep) || sweep->spared.sinks || sweep->spared.recent)
        add_rival(arms, sweep, sweep_is_priced(sweep) ? SWEEP_RIVAL : MSE_AT_8, sweep->spared);
    return arms;
}

static Arm *stand_in_for_plan(const Sweep *sweep, Budget budget) {
    if (budget.engine) {
        Arm *smallest = budget_allocate(sweep, budget);
        g_clear_pointer(&smallest->setting, g_free); // so that it has a rival
        return smallest;
    }
    Format format = sweep_format(sweep, (int)sweep->formats->len - 1);
    Arm *arm = arm_uniform("plan", sweep->config, format, format);
    arm->spared = sweep->spared;
    size_t bytes = cell_count(sweep->config) * table_floats(sweep->config->head_size) * sizeof(float);
    if (format.kind == FORMAT_FITTED)
        arm->tables = g_bytes_new_take(g_malloc0(bytes), bytes);
    return arm;
}

static bool prepare(void *context, Run *run, Results *results, [[maybe_unused]] GString *state, GError **error) {
    Calibration *calibration = context;
    const Options *options = run->options;
    if (!budget_read(&calibration->budget, options, window_length(options->context, options->scored), error))
        return false;
    run->needs_backward = !options_use(options, "mse");
    g_autoptr(GArray) formats = run->needs_backward ? read_formats(run, results, error) : NULL;
    calibration->sweep = sweep_new(&run->inputs.config, formats, (Spared){options->sinks, options->recent});
    if ((run->needs_backward && !formats) || !budget_check_engine(&calibration->sweep, calibration->budget, error))
        return false;
    run->arms = with_rivals(stand_in_for_plan(&calibration->sweep, calibration->budget), &calibration->sweep,
                            calibration->budget);
    run->fits = true;
    if (!run->needs_backward)
        return true;
    if (options->sinks + options->recent >= options->context + options->scored)
        return fail_input(error,
                          "--sinks and --recent cover a whole window, so nothing would be measured; raise --context");
    return choices_read_cached_layers(calibration->exact_layers, options->layers, &run->inputs.config, error) &&
           (calibration->budget.kind == BUDGET_KL || budget_check(&calibration->sweep, calibration->budget, error));
}

static Arm *find_plan(Calibration *calibration, Run *run, Results *results, GError **error) {
    Sweep *sweep = &calibration->sweep;
    if (!sweep_is_priced(sweep)) {
        json_object_set_new(results->summary, "threshold", json_real(run->options->threshold));
        return sweep_by_mse(sweep, run, error) ? sweep_plan_by_threshold(sweep, run->options->threshold) : NULL;
    }
    results_add_budget(results, calibration->budget);
    if (!sweep_by_gradient(sweep, run, results, error) ||
        (options_use(run->options, "exact") && !sweep_exactly(sweep, run, calibration->exact_layers, error)))
        return NULL;
    return calibration->budget.kind == BUDGET_KL
               ? tuning_find_plan(&calibration->nearest_kl, run, sweep, calibration->budget, error)
               : budget_allocate(sweep, calibration->budget);
}

static bool verify_plan(const Calibration *calibration, const GPtrArray *arms, Run *run, Results *results,
                        GError **error) {
    const Sweep *sweep = &calibration->sweep;
    for (Set set = SET_SCORED; set <= SET_RECALL; set++) {
        g_auto(Measurements) measured = {0};
        if (samples_count(&run->inputs.sets[set]) == 0)
            continue;
        if (!verify_arms(&measured, run, set, arms, sweep_is_priced(sweep) ? sweep : NULL, error))
            return false;
        measured.texts = set == SET_RECALL ? NULL : run->texts;
        if (set == SET_RECALL)
            results_add_recall(results, &measured);
        else
            results_add_measurements(results, set == SET_LONG ? "/long" : "", &measured, calibration->budget.length);
    }
    return true;
}

// The sweep is still stored, so that another limit need not repeat it.
static void refuse_limit(const Calibration *calibration, const Arm *plan, const Run *run, Results *results) {
    results_add_prediction(results, plan, calibration->budget.length, sweep_predict(&calibration->sweep, plan),
                           window_length(run->options->context, run->options->scored));
    json_object_set_new(results->summary, "refusal",
                        json_sprintf("no plan of these --formats holds --max-kl %g, though the sweep is kept in %s for "
                                     "allocate; the nearest is --max-kl %g",
                                     calibration->budget.limit, run->folder.path, calibration->nearest_kl));
}

// The search for an engine's smallest safe setting has no limit of the user's, and its verdict may be that none is
// safe.
static void judge_limit(const Calibration *calibration, const Run *run, Results *results) {
    if (calibration->budget.kind != BUDGET_KL || run->options->seeks_safe)
        return;
    size_t i;
    json_t *arm;
    json_array_foreach(json_object_get(results->summary, "arms"), i, arm) {
        double kl = fmax(json_member_number(arm, "mean_kl"), json_member_number(arm, "recall_kl"));
        if (g_str_equal(json_member_text(arm, "arm", ""), "plan") && kl > calibration->budget.limit)
            json_object_set_new(results->summary, "missed_limit",
                                json_sprintf("the plan misses --max-kl %g, with a KL of %.3g on held-out spans of %d "
                                             "tokens; lower the limit, or fit on more text that is like them",
                                             calibration->budget.limit, kl, json_member_count(arm, "length")));
    }
}

static bool calibrate(void *context, Run *run, Results *results, GError **error) {
    Calibration *calibration = context;
    const Sweep *sweep = &calibration->sweep;
    const Samples *sets = run->inputs.sets;
    json_object_update_new(results->summary,
                           json_pack("{ss sI sI sI}", "sensitivity", run->options->sensitivity, "fit_samples",
                                     (json_int_t)samples_count(&sets[SET_FIT]), "fit_tokens",
                                     (json_int_t)sets[SET_FIT].tokens->len, "fit_recall_windows",
                                     (json_int_t)samples_count(&sets[SET_FIT_RECALL])));
    Arm *plan = find_plan(calibration, run, results, error);
    if (!plan)
        return false;
    g_autoptr(GPtrArray) arms = with_rivals(plan, sweep, calibration->budget);
    // An engine's finest setting is still the answer, and its table says whether that is safe.
    if (calibration->nearest_kl > 0 && !calibration->budget.engine)
        refuse_limit(calibration, plan, run, results);
    else if (!verify_plan(calibration, arms, run, results, error))
        return false;
    judge_limit(calibration, run, results);
    results_add_sweep(results, sweep);
    results_add_plan(results, plan, sweep);
    if (sweep_is_priced(sweep)) {
        results_add_engines(results, sweep, calibration->budget, plan, run->options->safe_kl);
        results_add_fp8_scales(results, sweep);
        held_out_add_marks(results, run);
        g_autofree char *checkpoint = run->inputs.model.commit ? g_strdup(run->options->model)
                                                               : g_canonicalize_filename(run->options->model, NULL);
        json_object_set_new(results->summary, "checkpoint", json_string(checkpoint));
    }
    return true;
}

bool command_calibrate(Options *options, GError **error) {
    Calibration calibration = {0};
    bool done = run_job(options, (Job){.prepare = prepare, .measure = calibrate, .context = &calibration}, error);
    sweep_clear(&calibration.sweep);
    return done;
}
