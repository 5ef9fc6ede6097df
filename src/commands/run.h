// What the commands that run a model share: from options to a model on a device, and from results to a folder.
#pragma once

#include "analysis/measurement.h"
#include "cluster/binding.h"
#include "commands/inputs.h"
#include "output/folder.h"

typedef struct {
    Options *options;
    double started;
    Inputs inputs;
    GStrv texts; // the titles of the scored texts, if there are several
    Model *model;
    ResultFolder folder;
    Binding binding;
    Engine *engine;
    char *model_stamp; // on rank 0: what tells a folder's files from earlier ones of the same name
    // For the memory plan, from a job's `prepare`: its arms or ones as large, `ref` first; and its use of fit text.
    GPtrArray *arms;
    bool fits, needs_backward;
    bool decodes;          // so the packed cache's ops are checked too
    int64_t cached_tokens; // of the last arm's packed cache, which stays beside the passes
    // Or: it scores nothing, and takes the first sample through the layers once, with this much else on the device.
    bool is_one_pass;
    size_t held_bytes;
    json_t *memory_plans; // by precision
    NumberType precision; // the run's usual operands, and their KL from f32
    double floor_kl;
} Run;

typedef struct {
    // Reads the command's own options against the model's configuration, before the weights are fetched. It adds to
    // `state` what can change the result although the options stay the same.
    bool (*prepare)(void *context, Run *run, Results *results, GString *state, GError **error);
    // Collective. Not called if the folder has the results already.
    bool (*measure)(void *context, Run *run, Results *results, GError **error);
    // Rank 0 only; may be NULL. Whether this job has all that its folder holds of another, and so may replace that.
    bool (*extends)(bool *answer, const Run *run, GError **error);
    void *context;
} Job;

// Collective.
bool run_job(Options *options, Job job, GError **error);

// Its steps, for a command without a result folder. The last is collective, and needs the binding.
Run run_new(Options *options);
void run_clear(Run *run);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Run, run_clear)
bool run_open_model(Run *run, GError **error);
bool run_open_engine(Run *run, GError **error);

// The model's name without its commit.
char *run_model_title(const Run *run);

// Of a set's windows. Only the long spans can be too short for --scored.
int64_t run_scored(const Run *run, Set set);

// A window of a set of text and the set of recall text that follows it, taken together.
Window run_mixed_window(const Run *run, Set text, int index);
int run_mixed_count(const Run *run, Set text);

// Names what the model cannot have in the summary.
void results_add_unavailable(Results *results, const char *name, const char *reason);
