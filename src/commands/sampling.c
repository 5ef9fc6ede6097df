// A window's record is its result, then each cell's bytes of samples, then those samples. They are bulky, and later
// windows displace many, so a rank saves its finished windows only when that is due.
#include "commands/sampling.h"

#include "base/log.h"
#include "base/random.h"
#include "cluster/tasks.h"
#include "cluster/transfer.h"
#include "pass/capture.h"

typedef struct {
    Run *run;
    const Sweep *sweep;
    Reservoir *reservoirs;
    int cells, window;
    size_t result_bytes;  // of a window
    char **unsaved;       // [window]: a copy of its result, or NULL
    size_t *sample_bytes; // [cell], of the record that is being written
} Work;

static JournalKey record_key(const Run *run, int window) {
    return journal_key(journal_root("capture"), type_name(run->engine->type), window);
}

static uint64_t draws_key(const Work *work, Draws draws) {
    return random_key(random_key(work->run->options->seed, draws), work->window);
}

static void take_vectors(void *context, int layer, Side side, Matrix vectors, Matrix gradients, double scale) {
    Work *work = context;
    const ModelConfig *config = work->sweep->config;
    scale /= sqrt(run_mixed_count(work->run, SET_FIT));
#pragma omp parallel for
    for (int head = 0; head < side_heads(config, side); head++) {
        int cell = cell_number(config, (Cell){layer, side, head}), size = config->head_size;
        reservoir_offer_rows(&work->reservoirs[cell], matrix_cols(vectors, head * size, size),
                             matrix_cols(gradients, head * size, size), scale, work->window, work->sweep->spared.sinks,
                             random_key(draws_key(work, DRAWS_SAMPLE), cell));
    }
}

static void list_samples(const Work *work, int window, GArray *parts) {
    g_array_append_vals(parts, &(Part){work->sample_bytes, work->cells * sizeof *work->sample_bytes}, 1);
    for (int cell = 0; cell < work->cells; cell++)
        work->sample_bytes[cell] = reservoir_list_window(&work->reservoirs[cell], window, parts);
}

static void merge_samples(void *context, const char *listed, size_t bytes) {
    const Work *work = context;
    const size_t *sample_bytes = (const size_t *)listed;
    size_t offset = work->cells * sizeof *sample_bytes;
    for (int cell = 0; cell < work->cells && offset <= bytes && sample_bytes[cell] <= bytes - offset; cell++) {
        reservoir_merge(&work->reservoirs[cell], listed + offset, sample_bytes[cell]);
        offset += sample_bytes[cell];
    }
}

static bool save_finished_windows(const Work *work, GError **error) {
    for (int window = 0; window < run_mixed_count(work->run, SET_FIT); window++) {
        g_autofree char *result = g_steal_pointer(&work->unsaved[window]);
        if (!result)
            continue;
        g_autoptr(GArray) parts = g_array_new(FALSE, FALSE, sizeof(Part));
        g_array_append_vals(parts, &(Part){result, work->result_bytes}, 1);
        list_samples(work, window, parts);
        if (!journal_put_parts(record_key(work->run, window), (const Part *)parts->data, parts->len, error))
            return false;
    }
    return true;
}

static bool list_running_window(void *context, GArray *parts, GError **error) {
    const Work *work = context;
    if (!save_finished_windows(work, error))
        return false;
    list_samples(work, work->window, parts);
    return true;
}

static bool restore_window(void *result, Work *work) {
    g_autoptr(GBytes) record = journal_get(record_key(work->run, work->window));
    if (!record || g_bytes_get_size(record) < work->result_bytes)
        return false;
    const char *content = g_bytes_get_data(record, NULL);
    memcpy(result, content, work->result_bytes);
    merge_samples(work, content + work->result_bytes, g_bytes_get_size(record) - work->result_bytes);
    tasks_report_restored();
    return true;
}

static bool capture_task(void *result, int window, void *context, GError **error) {
    Work *work = context;
    work->window = window;
    if (restore_window(result, work))
        return true;
    Capture capture = {.key = draws_key(work, DRAWS_PROBE),
                       .spared = work->sweep->spared,
                       .formats = (const Format *)work->sweep->formats->data,
                       .format_count = work->sweep->plain_count,
                       .shortlist = &work->sweep->shortlist,
                       .scratch = work->run->options->scratch,
                       .take = take_vectors,
                       .draft_key = record_key(work->run, window),
                       .list_taken = list_running_window,
                       .take_back = merge_samples,
                       .context = work};
    if (!capture_window(result, work->run->engine, run_mixed_window(work->run, SET_FIT, window), &capture, error))
        return false;
    work->unsaved[window] = g_memdup2(result, work->result_bytes);
    if (!journal_has_drafts() && !journal_is_due())
        return true;
    if (!save_finished_windows(work, error))
        return false;
    journal_drop_drafts();
    return journal_carry_on(error);
}

size_t sampling_result_bytes(const Run *run, const Sweep *sweep) {
    return run_mixed_count(run, SET_FIT) * capture_result_bytes(sweep->config, sweep->plain_count);
}

void *sampling_run(Reservoir *reservoirs, Run *run, const Sweep *sweep, GError **error) {
    int windows = run_mixed_count(run, SET_FIT), cells = cell_count(sweep->config);
    g_autofree char **unsaved = g_new0(char *, windows);
    g_autofree size_t *sample_bytes = g_new0(size_t, cells);
    Work work = {run, sweep, reservoirs, cells, 0, sampling_result_bytes(run, sweep) / windows, unsaved, sample_bytes};
    double started = clock_seconds();
    g_autofree void *result =
        tasks_run_unsaved(&(Phase){"capture", windows, work.result_bytes, capture_task, &work}, error);
    // This is the last chance: the samples now move to their cells' owners.
    bool saved = (result && !journal_is_worth(started)) || save_finished_windows(&work, result ? error : NULL);
    for (int window = 0; window < windows; window++)
        g_free(unsaved[window]);
    return result && cluster_agree(saved, error) ? g_steal_pointer(&result) : NULL;
}

// For each cell, bit by bit: the highest level that enough records of all ranks reach to fill its reservoir. Only those
// need to travel, so the traffic does not grow with the ranks.
static uint32_t *find_least_levels(const Reservoir *reservoirs, int cells) {
    uint32_t *least = g_new0(uint32_t, cells);
    g_autofree int *reaching = g_new(int, cells);
    g_autoptr(GPtrArray) levels = g_ptr_array_new_with_free_func(g_free);
    for (int cell = 0; cell < cells; cell++)
        g_ptr_array_add(levels, reservoir_levels(&reservoirs[cell]));
    for (uint32_t bit = 1 << (LEVEL_BITS - 1); bit; bit >>= 1) {
        for (int cell = 0; cell < cells; cell++) {
            const uint32_t *own = levels->pdata[cell], tried = least[cell] | bit;
            int count = 0;
            for (unsigned i = 0; i < reservoirs[cell].count; i++)
                count += own[i] >= tried;
            reaching[cell] = count;
        }
        cluster_sum(reaching, cells);
        for (int cell = 0; cell < cells; cell++)
            least[cell] |= reaching[cell] > (int)reservoirs[cell].capacity ? bit : 0;
    }
    return least;
}

void sampling_exchange(Reservoir *reservoirs, int cells) {
    if (cluster_size() == 1)
        return;
    g_autofree uint32_t *least = find_least_levels(reservoirs, cells);
    for (int cell = 0; cell < cells; cell++) {
        Reservoir *own = &reservoirs[cell];
        bool owns = sampling_owner(cell) == cluster_rank();
        if (!owns)
            reservoir_thin(own, least[cell]);
        g_autoptr(GBytes) others = transfer_gather(own->records, owns ? 0 : reservoir_bytes(own), sampling_owner(cell));
        if (owns)
            reservoir_merge(own, g_bytes_get_data(others, NULL), g_bytes_get_size(others));
        else
            reservoir_clear(own);
    }
}

void sampling_forget(const Run *run) {
    for (int window = 0; window < run_mixed_count(run, SET_FIT); window++)
        journal_drop(record_key(run, window));
}
