#include "commands/held_out.h"

#include "text/overlap.h"

void held_out_add_marks(Results *results, const Run *run) {
    const Samples *fitted = &run->inputs.sets[SET_FIT];
    Batch all = samples_batch(fitted, 0, samples_count(fitted));
    json_t *list = json_array();
    for (int64_t sample = 0; sample < all.count; sample++) {
        g_autofree char *marks = overlap_marks(batch_sample(all, sample), batch_length(all, sample));
        json_array_append_new(list, json_string(marks));
    }
    json_object_set_new(results->summary, FIT_MARKS, list);
}

static bool was_fitted_on(const Arm *plan, GHashTable *scored) {
    g_auto(GStrv) parts = g_regex_split_simple("^plan:|(?:\\+(?:sinks|recent)\\d+)+$", plan->name, G_REGEX_RAW, 0);
    g_autoptr(json_t) summary = parts[0] && parts[1] ? folder_read_summary(parts[1], NULL) : NULL;
    size_t i;
    json_t *marks;
    json_array_foreach(json_object_get(summary, FIT_MARKS), i, marks) {
        if (json_is_string(marks) && overlap_shares_marks(scored, json_string_value(marks)))
            return true;
    }
    return false;
}

bool held_out_check_plans(const Run *run, GError **error) {
    g_autoptr(GHashTable) scored = NULL;
    for (guint i = 0; i < run->arms->len; i++) {
        const Arm *arm = run->arms->pdata[i];
        if (!arm->tables)
            continue;
        scored = scored ? scored : overlap_runs(&run->inputs.sets[SET_SCORED]);
        if (was_fitted_on(arm, scored))
            return fail_input(error,
                              "%s was fitted on text that is also in the scored windows, so its KL would look too "
                              "good; give another --text, or --span-ends that avoid that part",
                              arm->name);
    }
    return true;
}
