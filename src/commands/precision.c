#include "commands/precision.h"

#include "analysis/measurement.h"
#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "cluster/transfer.h"
#include "commands/memory_plan.h"
#include "commands/not_finite.h"
#include "commands/weight_sharing.h"
#include "kernels/check/check.h"
#include "pass/probes.h"

static const double KL_SHARE = 0.1, KL_MARGIN = 2e-5;

// Above this floor, perplexities and the cached vectors themselves would be off.
static const double FLOOR_MAX = 1e-3;

// An arm and its reference are each one floor away from f32, and a short probe can show half the true floor.
static const double FLOORS_OF_ERROR = 4;

bool precision_is_automatic(const Run *run) {
    return g_str_equal(run->options->precision, "auto");
}

// A fault in a kernel that only other models use must not stop this one.
static bool check_needed_ops(const Run *run, NumberType type, GError **error) {
    const ModelConfig *config = &run->inputs.config;
    g_autoptr(GStrvBuilder) unused = g_strv_builder_new();
    if (!config_has_delta(config))
        g_strv_builder_add_many(unused, "delta", "delta_backward", NULL);
    if (!config_has_experts(config))
        g_strv_builder_add_many(unused, "matmul_groups", "route", "route_backward", NULL);
    if (!transfer_uses_nccl())
        g_strv_builder_add(unused, "checksum");
    if (!run->is_one_pass)
        g_strv_builder_add(unused, "attention_matrix");
    if (!run->decodes)
        g_strv_builder_add_many(unused, "packed_read", "packed_attention", NULL);
    g_auto(GStrv) names = g_strv_builder_end(unused);
    return check_ops_briefly(run->binding.device, type, (const char *const *)names, error);
}

bool precision_use(Run *run, NumberType type, GError **error) {
    if (run->engine && run->engine->type == type)
        return true;
    engine_close(run->engine);
    run->engine = engine_open(run->binding.device, run->model, type, run->binding.memory, run->needs_backward);
    run->engine->report = tasks_report;
    return cluster_agree(memory_plan_apply(run, run->engine, error) && check_needed_ops(run, type, error), error) &&
           weight_sharing_start(run->engine, &run->binding, error);
}

Window precision_probe(const Run *run) {
    Window probe = window_of(&run->inputs.sets[SET_SCORED], 0, run->options->scored);
    int64_t length = MIN(PROBE_TOKENS, probe.context + probe.scored);
    probe.context = length / 4;
    probe.scored = length - probe.context;
    return probe;
}

static bool probe_or_restore(Run *run, GError **error) {
    JournalKey key = journal_key(journal_root("floor"), type_name(run->precision), 0);
    double started = clock_seconds();
    return journal_read(key, &run->floor_kl, sizeof run->floor_kl) ||
           (probe_rounding(&run->floor_kl, run->engine, precision_probe(run), error) &&
            (!journal_is_worth(started) || journal_put(key, &run->floor_kl, sizeof run->floor_kl, error)));
}

static bool measure_floor(Run *run, GError **error) {
    double started = clock_seconds();
    if (!cluster_agree(!cluster_leads() || probe_or_restore(run, error), error))
        return false;
    cluster_share(&run->floor_kl, sizeof run->floor_kl);
    log_detail("rounding floor of %s: %.3g, in %.2f s", type_name(run->precision), run->floor_kl,
               clock_seconds() - started);
    return true;
}

static bool try_type(Run *run, NumberType type, GError **error) {
    run->precision = type;
    run->floor_kl = 0;
    return precision_use(run, type, error) &&
           (!precision_can_retreat(run) || cluster_agree(memory_plan_check_f32(run, error), error)) &&
           (type == TYPE_F32 || measure_floor(run, error));
}

static bool fail_in_probe(const Run *run, GError **error) {
    return cluster_agree(
        !cluster_leads() || not_finite_in_window(run, precision_probe(run), run->arms->pdata[0], error), error);
}

bool precision_choose(Run *run, GError **error) {
    // What one pass shows is single values, not a mean over which rounding evens out.
    if (run->is_one_pass) {
        run->precision = precision_by_name(run->options->precision);
        run->floor_kl = run->precision == TYPE_F32 ? 0 : NAN;
        return precision_use(run, run->precision, error);
    }
    if (!precision_is_automatic(run))
        return try_type(run, precision_by_name(run->options->precision), error) &&
               (isfinite(run->floor_kl) || fail_in_probe(run, error));
    NumberType type = run->binding.device->fastest_type;
    cluster_share(&type, sizeof type);
    while (try_type(run, type, error)) {
        if (run->floor_kl <= FLOOR_MAX)
            return true;
        // Only an overflow of f16 leaves hope for bf16, which has more range but fewer digits.
        NumberType next = type == TYPE_F16 && !isfinite(run->floor_kl) ? TYPE_BF16 : TYPE_F32;
        log_say("Rounding to %s moves this model by a KL of %.2g; using %s.", type_name(type), run->floor_kl,
                type_name(next));
        type = next;
    }
    return false;
}

bool precision_is_too_coarse(const Run *run, double kl) {
    return precision_is_automatic(run) && run->precision != TYPE_F32 &&
           (!isfinite(kl) || FLOORS_OF_ERROR * run->floor_kl > fmax(KL_SHARE * kl, KL_MARGIN));
}

double precision_noise(const Run *run) {
    return fmax(FLOORS_OF_ERROR * run->floor_kl, KL_MARGIN);
}

bool precision_can_retreat(const Run *run) {
    return precision_is_automatic(run) && run->engine->type != TYPE_F32;
}

bool precision_retreat(Run *run, const char *what, GError **error) {
    return precision_can_retreat(run)
               ? precision_use(run, TYPE_F32, error)
               : cluster_agree(!cluster_leads() || not_finite_in_fit_text(run, what, error), error);
}
