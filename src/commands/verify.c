#include "commands/verify.h"

#include "commands/precision.h"
#include "commands/spans.h"

static const char *const phase_names[SET_COUNT] = {[SET_SCORED] = "spans",
                                                   [SET_LONG] = "spans of --length",
                                                   [SET_RECALL] = "recall spans",
                                                   [SET_TUNING] = "tuning",
                                                   [SET_TUNING_RECALL] = "tuning on recall text"};

// `chosen` holds Measurement pointers, with `ref` first. That runs every time, but keeps its best row.
static bool measure(Run *run, NumberType type, Set set, const GPtrArray *chosen, GError **error) {
    g_autoptr(GPtrArray) arms = g_ptr_array_new();
    for (guint i = 0; i < chosen->len; i++)
        g_ptr_array_add(arms, (Arm *)((Measurement *)chosen->pdata[i])->arm);
    g_auto(Measurements) fresh = measurements_new(arms, &run->inputs.sets[set], run_scored(run, set));
    g_autofree char *name = g_strconcat(phase_names[set], type == run->precision ? "" : ", in f32", NULL);
    if (!precision_use(run, type, error) || !spans_score(&fresh, run, name, error))
        return false;
    for (guint i = 0; i < chosen->len; i++) {
        Measurement *arm = chosen->pdata[i];
        if (!arm->is_filled || (type == TYPE_F32 && arm->precision != TYPE_F32))
            measurement_fill(arm, &fresh, fresh.arms[i].scores, fresh.arms[i].costs, type);
    }
    return true;
}

static bool is_finite(const Measurements *all, const Measurement *arm) {
    return scores_are_finite(arm->scores, all->spans * all->scored);
}

bool verify_missing(Measurements *measurements, Run *run, Set set, const Sweep *sweep, GError **error) {
    Measurement *reference = measurements->arms, *end = reference + measurements->count;
    g_autoptr(GPtrArray) usual = g_ptr_array_new(), exact = g_ptr_array_new();
    g_ptr_array_add(usual, reference);
    g_ptr_array_add(exact, reference);
    for (Measurement *arm = reference + 1; arm < end; arm++) {
        double predicted = sweep ? sweep_predict(sweep, arm->arm) : NAN;
        arm->predicted_kl = set == SET_LONG ? NAN : predicted; // prices hold for the length of a window
        if (!arm->is_filled)
            g_ptr_array_add(!isnan(predicted) && precision_is_too_coarse(run, predicted) ? exact : usual, arm);
    }
    if ((usual->len > 1 || (exact->len == 1 && !reference->is_filled)) &&
        !measure(run, run->precision, set, usual, error))
        return false;
    for (guint i = 1; i < usual->len; i++) {
        Measurement *arm = usual->pdata[i];
        if (precision_is_too_coarse(run, is_finite(measurements, arm) ? arm->figures.mean_kl : NAN))
            g_ptr_array_add(exact, arm);
    }
    return (exact->len == 1 && is_finite(measurements, reference)) || measure(run, TYPE_F32, set, exact, error);
}

bool verify_arms(Measurements *measurements, Run *run, Set set, const GPtrArray *arms, const Sweep *sweep,
                 GError **error) {
    *measurements = measurements_new(arms, &run->inputs.sets[set], run_scored(run, set));
    return verify_missing(measurements, run, set, sweep, error);
}
