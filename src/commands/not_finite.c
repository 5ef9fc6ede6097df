#include "commands/not_finite.h"

#include "pass/fault.h"

static const char *cure(const Run *run) {
    return run->engine->type == TYPE_F16 ? "use --precision auto" : "the checkpoint may hold NaN or infinity";
}

static bool fail_at(const Run *run, Fault fault, const char *circumstance, GError **error) {
    g_autofree char *maker =
        fault.layer == FAULT_IN_EMBEDDING ? g_strdup("the embedding") : g_strdup_printf("layer %d", fault.layer);
    return fail_run(error,
                    "%s is the first whose output is not finite in %s, from position %" G_GINT64_FORMAT " %s; %s",
                    maker, type_name(run->engine->type), fault.position, circumstance, cure(run));
}

bool not_finite_in_window(const Run *run, Window window, const Arm *arm, GError **error) {
    const int64_t starts[] = {0, window.context + window.scored};
    g_autofree char *circumstance = g_strdup_printf("with the cache of %s", arm->name);
    Fault fault;
    if (!fault_find(&fault, run->engine, (Batch){window.tokens, starts, 1}, arm, error))
        return false;
    return fault.layer != FAULT_NONE
               ? fail_at(run, fault, circumstance, error)
               : fail_run(error, "the output projection is the first whose output is not finite in %s, %s; %s",
                          type_name(run->engine->type), circumstance, cure(run));
}

bool not_finite_in_fit_text(const Run *run, const char *what, GError **error) {
    g_autoptr(Arm) reference = arm_reference(&run->inputs.config);
    Fault fault = {FAULT_NONE, 0};
    for (Set set = SET_FIT; set <= SET_FIT_RECALL; set++)
        for (int64_t i = 0; i < samples_count(&run->inputs.sets[set]) && fault.layer == FAULT_NONE; i++)
            if (!fault_find(&fault, run->engine, samples_batch(&run->inputs.sets[set], i, 1), reference, error))
                return false;
    return fault.layer != FAULT_NONE ? fail_at(run, fault, "of the fit text", error)
                                     : fail_run(error, "%s are not finite in %s, though every layer's output is; %s",
                                                what, type_name(run->engine->type), cure(run));
}

bool not_finite_trace_back(const Run *run, Batch batch, int layer, GError **error) {
    g_autoptr(GError) symptom = g_steal_pointer(error);
    Fault fault;
    if (fault_find(&fault, run->engine, batch, run->arms->pdata[0], NULL) && fault.layer != FAULT_NONE &&
        fault.layer < layer)
        return fail_at(run, fault, "of the text", error);
    return fail_run(error, "%s; %s", symptom->message, cure(run));
}

bool check_finite(const Run *run, const TokenScore *scores, Window window, Arms arms, GError **error) {
    for (int i = 0; i < arms.count; i++)
        if (!scores_are_finite(scores + i * window.scored, window.scored))
            return not_finite_in_window(run, window, arms.each[i], error);
    return true;
}
