#include "cluster/tasks.h"
#include "commands/precision.h"
#include "commands/sweeps.h"

// Short samples run together, so that the weights are read once for about this many tokens.
enum { TASK_TOKENS = 512 };

typedef struct {
    Run *run;
    const Sweep *sweep;
    GArray *batches;
} Work;

static GArray *group_samples(const Samples *samples) {
    GArray *batches = g_array_new(FALSE, FALSE, sizeof(Batch));
    for (int64_t first = 0; first < samples_count(samples);) {
        Batch batch = samples_batch(samples, first, 1);
        while (first + batch.count < samples_count(samples) &&
               batch.starts[batch.count + 1] - batch.starts[0] <= TASK_TOKENS)
            batch.count++;
        g_array_append_val(batches, batch);
        first += batch.count;
    }
    return batches;
}

static bool sweep_batch(void *result, int task, void *context, GError **error) {
    const Work *work = context;
    return meter_batch(result, work->run->engine, g_array_index(work->batches, Batch, task),
                       (const Format *)work->sweep->formats->data, MSE_WIDTHS, tasks_key(), error);
}

bool sweep_by_mse(Sweep *sweep, Run *run, GError **error) {
    const Samples *samples = &run->inputs.sets[SET_FIT];
    size_t count = (size_t)cell_count(sweep->config) * MSE_WIDTHS;
    g_autoptr(GArray) batches = group_samples(samples);
    g_autofree Price *sums = tasks_run(
        &(Phase){"sweep", (int)batches->len, count * sizeof *sums, sweep_batch, &(Work){run, sweep, batches}}, error);
    if (!sums)
        return false;
    for (size_t i = 0; i < count; i++) {
        sweep->prices[i].mse = 0;
        for (guint task = 0; task < batches->len; task++)
            sweep->prices[i].mse += sums[task * count + i].mse / (double)samples_count(samples);
    }
    return sweep_is_finite(sweep, MSE_WIDTHS) ||
           (precision_retreat(run, "the keys and values", error) && sweep_by_mse(sweep, run, error));
}
