#include "cluster/tasks.h"
#include "commands/not_finite.h"
#include "commands/precision.h"
#include "commands/sweeps.h"

// The trials of a task share one pass of the reference, and each forks from it at the input of its own layer.
enum { TASK_TRIALS = 16 };

typedef struct {
    int cell, format;
} Trial;

typedef struct {
    Run *run;
    const Sweep *sweep;
    GArray *trials;
    int windows;
} Work;

// Trials of later layers are cheaper. Groups come from both ends in turn, so that the pace is even and the ETA holds.
static guint first_trial(const Work *work, int turn) {
    int groups = (int)divide_up(work->trials->len, TASK_TRIALS);
    return (turn % 2 ? groups - 1 - turn / 2 : turn / 2) * TASK_TRIALS;
}

static bool run_trials(void *result, int task, void *context, GError **error) {
    const Work *work = context;
    g_autoptr(GPtrArray) arms = arm_list_new();
    g_ptr_array_add(arms, arm_reference(work->sweep->config));
    for (guint i = first_trial(work, task / work->windows); i < work->trials->len && arms->len <= TASK_TRIALS; i++) {
        Trial trial = g_array_index(work->trials, Trial, i);
        Arm *arm = arm_reference(work->sweep->config);
        arm->formats[trial.cell] = sweep_format(work->sweep, trial.format);
        sweep_equip(work->sweep, arm);
        g_ptr_array_add(arms, arm);
    }
    Window window = run_mixed_window(work->run, SET_TUNING, task % work->windows);
    g_autofree TokenScore *scores = g_new0(TokenScore, arms->len * window.scored);
    JournalKey keys[1 + TASK_TRIALS];
    for (guint i = 0; i < arms->len; i++)
        keys[i] = journal_key(tasks_key(), "trial", i);
    Arms kept = arms_in(arms);
    kept.keys = keys;
    if (!score_window(scores, work->run->engine, window, kept, error) ||
        !check_finite(work->run, scores, window, kept, error))
        return false;
    for (guint i = 1; i < arms->len; i++)
        ((double *)result)[i - 1] = figures_of(scores + i * window.scored, window.scored).mean_kl;
    return true;
}

// Recall text weighs as much as it did in the capture.
static double weight_of(const Run *run, int window) {
    const Samples *sets = run->inputs.sets;
    double recall = (double)samples_count(&sets[SET_FIT_RECALL]) / run_mixed_count(run, SET_FIT);
    return window < samples_count(&sets[SET_TUNING]) ? (1 - recall) / (double)samples_count(&sets[SET_TUNING])
                                                     : recall / (double)samples_count(&sets[SET_TUNING_RECALL]);
}

bool sweep_exactly(Sweep *sweep, Run *run, const bool *layers, GError **error) {
    g_autoptr(GArray) trials = g_array_new(FALSE, FALSE, sizeof(Trial));
    for (int cell = 0; cell < cell_count(sweep->config); cell++)
        for (guint choice = 0; layers[cell_at(sweep->config, cell).layer] && choice < sweep->choices->len; choice++)
            g_array_append_vals(trials, &(Trial){cell, sweep_choice(sweep, (int)choice)}, 1);
    Work work = {run, sweep, trials, run_mixed_count(run, SET_TUNING)};
    if (weight_of(run, work.windows - 1) == 0)
        work.windows = (int)samples_count(&run->inputs.sets[SET_TUNING]);
    // One cell's KL is far below the floor of any 16-bit type.
    if (!precision_use(run, precision_is_automatic(run) ? TYPE_F32 : run->precision, error))
        return false;
    int tasks = (int)divide_up(trials->len, TASK_TRIALS) * work.windows;
    g_autofree double *kl =
        tasks_run(&(Phase){"exact sweep", tasks, TASK_TRIALS * sizeof *kl, run_trials, &work}, error);
    if (!kl)
        return false;
    size_t count = (size_t)cell_count(sweep->config) * sweep->formats->len;
    sweep->gradient_kl = g_new(double, count);
    for (size_t i = 0; i < count; i++)
        sweep->gradient_kl[i] = sweep->prices[i].kl;
    for (int task = 0; task < tasks; task++) {
        guint first = first_trial(&work, task / work.windows);
        for (guint i = first; i < MIN(first + TASK_TRIALS, trials->len); i++) {
            Price *price =
                sweep_price(sweep, g_array_index(trials, Trial, i).cell, g_array_index(trials, Trial, i).format);
            price->kl = (task % work.windows ? price->kl : 0) +
                        weight_of(run, task % work.windows) * kl[(size_t)task * TASK_TRIALS + i - first];
        }
    }
    return true;
}
