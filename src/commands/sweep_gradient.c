#include <omp.h>

#include "analysis/pricing.h"
#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "cluster/transfer.h"
#include "commands/precision.h"
#include "commands/sampling.h"
#include "commands/sweeps.h"
#include "journal/stop.h"
#include "kernels/devices.h"
#include "output/sweep_results.h"

typedef struct {
    Run *run;
    Sweep *sweep;
    int capacity;
    Reservoir *reservoirs; // [cell]; after the exchange only a cell's owner has any of it
    Matrix rope_table;
    // All that the two phases find, as one record: the windows' results, then each cell's result.
    char *findings;
} Work;

static void work_clear(Work *work) {
    for (int cell = 0; cell < cell_count(work->sweep->config); cell++)
        reservoir_clear(&work->reservoirs[cell]);
    g_free(work->reservoirs);
    g_free(work->rope_table.data);
    g_free(work->findings);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Work, work_clear)

static void keep_window_prices(const Work *work) {
    Sweep *sweep = work->sweep;
    int windows = run_mixed_count(work->run, SET_FIT), texts = (int)samples_count(&work->run->inputs.sets[SET_FIT]);
    int formats = sweep->plain_count, count = cell_count(sweep->config) * formats;
    size_t bytes = sampling_result_bytes(work->run, sweep) / windows;
    sweep_take_spots(sweep, work->findings + count * sizeof(Price), bytes, windows);
    for (int i = 0; i < count; i++) {
        Price mean = {0};
        for (int window = 0; window < windows; window++) {
            Price price = ((const Price *)(work->findings + window * bytes))[i];
            mean = (Price){mean.mse + (window < texts ? price.mse / texts : 0), mean.kl + price.kl / windows,
                           mean.kl_all_reads + price.kl_all_reads / windows};
        }
        *sweep_price(sweep, i / formats, i % formats) = mean;
    }
}

static bool capture_all(Work *work, GError **error) {
    Sweep *sweep = work->sweep;
    do {
        for (int cell = 0; cell < cell_count(sweep->config); cell++) {
            reservoir_clear(&work->reservoirs[cell]);
            work->reservoirs[cell] = reservoir_new(sweep->config->head_size, work->capacity);
        }
        g_autofree void *prices = sampling_run(work->reservoirs, work->run, sweep, error);
        if (!prices)
            return false;
        memcpy(work->findings, prices, sampling_result_bytes(work->run, sweep));
        keep_window_prices(work);
    } while (!sweep_is_finite(sweep, sweep->plain_count) && precision_retreat(work->run, "the gradients", error));
    return sweep_is_finite(sweep, sweep->plain_count);
}

// A cell's result is its prices, [format], then its tables before and after RoPE.
static size_t prices_bytes(const Sweep *sweep) {
    return sweep->formats->len * sizeof(Price);
}

static size_t cell_result_bytes(const Sweep *sweep) {
    return prices_bytes(sweep) + 2 * table_floats(sweep->config->head_size) * sizeof(float);
}

static bool has_fitted_formats(const Sweep *sweep) {
    return sweep->plain_count < (int)sweep->formats->len;
}

static char *cell_result(const Work *work, int cell) {
    return work->findings + sampling_result_bytes(work->run, work->sweep) + cell * cell_result_bytes(work->sweep);
}

static JournalKey cell_key(int cell) {
    return journal_key(journal_root("sweep"), "cell", cell);
}

static void price_or_restore(char *result, const Work *work, Pricer *pricer, int cell, double started) {
    const Sweep *sweep = work->sweep;
    if (pricer->error || journal_read(cell_key(cell), result, cell_result_bytes(sweep)))
        return;
    g_auto(CellSample) sample = reservoir_sample(&work->reservoirs[cell]);
    price_cell((Price *)result, (float *)(result + prices_bytes(sweep)), pricer, sweep, cell_at(sweep->config, cell),
               &sample, work->rope_table);
    if (!pricer->error && device_finish(pricer->host, &pricer->error) && journal_is_worth(started) &&
        journal_put(cell_key(cell), result, cell_result_bytes(sweep), &pricer->error))
        stop_check(&pricer->error);
}

// A rank's one task is all of its own cells, a thread to a cell.
static bool price_task(void *result, int rank, void *context, GError **error) {
    const Work *work = context;
    const Sweep *sweep = work->sweep;
    int cells = cell_count(sweep->config), ranks = cluster_size();
    static GMutex gpu_lock;
    Device *gpu = work->run->binding.device->is_gpu ? work->run->binding.device : NULL;
    GError *first_error = NULL;
    double started = clock_seconds();
#pragma omp parallel
    {
        Pricer pricer = {.device_lock = gpu ? &gpu_lock : NULL};
        pricer.host = device_open("cpu", 0, &pricer.error);
        pricer.device = gpu ? gpu : pricer.host;
#pragma omp for schedule(dynamic)
        for (int cell = rank; cell < cells; cell += ranks) {
            price_or_restore((char *)result + cell / ranks * cell_result_bytes(sweep), work, &pricer, cell, started);
            if (omp_get_thread_num() == 0)
                tasks_report((double)cell / cells);
        }
        if (pricer.host)
            pricer.host->ops.close(pricer.host);
#pragma omp critical
        first_error = first_error ? first_error : g_steal_pointer(&pricer.error);
        g_clear_error(&pricer.error);
    }
    if (first_error)
        g_propagate_error(error, first_error);
    return !first_error;
}

static bool price_all(Work *work, GError **error) {
    Sweep *sweep = work->sweep;
    const ModelConfig *config = sweep->config;
    int cells = cell_count(config), ranks = cluster_size();
    work->rope_table = rope_table_new(config, work->run->options->context + work->run->options->scored);
    size_t cell_bytes = cell_result_bytes(sweep), task_bytes = divide_up(cells, ranks) * cell_bytes;
    g_autofree char *results = tasks_run_unsaved(&(Phase){"sweep", ranks, task_bytes, price_task, work}, error);
    for (int cell = 0; results && cell < cells; cell++)
        memcpy(cell_result(work, cell), results + sampling_owner(cell) * task_bytes + cell / ranks * cell_bytes,
               cell_bytes);
    return results != NULL;
}

static bool keep_cell_results(const Work *work, GError **error) {
    Sweep *sweep = work->sweep;
    int cells = cell_count(sweep->config);
    size_t table_bytes = table_floats(sweep->config->head_size) * sizeof(float);
    char *tables[2];
    for (int after_rope = 0; after_rope < 2; after_rope++) {
        tables[after_rope] = sweep_needs_tables(sweep, after_rope) ? g_malloc(cells * table_bytes) : NULL;
        sweep->tables[after_rope] =
            tables[after_rope] ? g_bytes_new_take(tables[after_rope], cells * table_bytes) : NULL;
    }
    for (int cell = 0; cell < cells; cell++) {
        const char *own = cell_result(work, cell);
        for (int format = sweep->plain_count; format < (int)sweep->formats->len; format++)
            *sweep_price(sweep, cell, format) = ((const Price *)own)[format];
        for (int after_rope = 0; after_rope < 2; after_rope++)
            if (tables[after_rope])
                memcpy(tables[after_rope] + cell * table_bytes, own + prices_bytes(sweep) + after_rope * table_bytes,
                       table_bytes);
    }
    hedge_prices(sweep);
    return sweep_is_finite(sweep, (int)sweep->formats->len) || fail_run(error, "a fitted format's price is not finite");
}

// Every rank writes a slab of every dataset, so every rank gets all samples.
static void save_samples(Work *work, Results *results) {
    const ModelConfig *config = work->sweep->config;
    g_autoptr(GArray) samples = g_array_new(FALSE, FALSE, sizeof(CellSample));
    g_array_set_clear_func(samples, (GDestroyNotify)cell_sample_clear);
    for (int cell = 0; cell < cell_count(config); cell++) {
        Reservoir *reservoir = &work->reservoirs[cell];
        for (int rank = 0; rank < cluster_size(); rank++) {
            bool sends = sampling_owner(cell) == cluster_rank() && rank != cluster_rank();
            g_autoptr(GBytes) records =
                transfer_gather(reservoir->records, sends ? reservoir_bytes(reservoir) : 0, rank);
            reservoir_merge(reservoir, g_bytes_get_data(records, NULL), g_bytes_get_size(records));
        }
        g_array_append_vals(samples, (CellSample[]){reservoir_sample(reservoir)}, 1);
        reservoir_clear(reservoir);
    }
    results_add_samples(results, config, (const CellSample *)samples->data, work->capacity);
    int windows = run_mixed_count(work->run, SET_FIT);
    int64_t length = window_length(work->run->options->context, work->run->options->scored);
    int32_t *tokens = results_add_numbers(results, "/samples/tokens", ELEMENT_I32, "token id",
                                          DIMENSIONS({"window", windows}, {"token", length}));
    for (int window = 0; window < windows; window++)
        memcpy(tokens + window * length, run_mixed_window(work->run, SET_FIT, window).tokens, length * sizeof *tokens);
}

// Its record takes the place of the samples and the single cells, unless the samples are a result.
static bool save_findings(const Work *work, size_t bytes, GError **error) {
    if (!cluster_leads() || work->run->options->save_samples)
        return true;
    if (!journal_put(journal_root("sweep"), work->findings, bytes, error))
        return false;
    sampling_forget(work->run);
    for (int cell = 0; cell < cell_count(work->sweep->config); cell++)
        journal_drop(cell_key(cell));
    return true;
}

static bool find_or_restore(Work *work, GError **error) {
    bool fits = has_fitted_formats(work->sweep);
    size_t bytes = sampling_result_bytes(work->run, work->sweep) +
                   (fits ? cell_count(work->sweep->config) * cell_result_bytes(work->sweep) : 0);
    work->findings = g_malloc0(bytes);
    bool restored = cluster_leads() && journal_read(journal_root("sweep"), work->findings, bytes);
    cluster_share(&restored, sizeof restored);
    if (restored) {
        log_say("sweep: from the journal");
        cluster_share(work->findings, bytes);
        keep_window_prices(work);
        return true;
    }
    if (!capture_all(work, error))
        return false;
    sampling_exchange(work->reservoirs, cell_count(work->sweep->config));
    return (!fits || price_all(work, error)) && cluster_agree(save_findings(work, bytes, error), error);
}

bool sweep_by_gradient(Sweep *sweep, Run *run, Results *results, GError **error) {
    const ModelConfig *config = sweep->config;
    g_auto(Work) work = {.run = run,
                         .sweep = sweep,
                         .capacity = SAMPLE_ROWS_PER_VALUE * config->head_size,
                         .reservoirs = g_new0(Reservoir, cell_count(config))};
    if (!find_or_restore(&work, error) || (has_fitted_formats(sweep) && !keep_cell_results(&work, error)))
        return false;
    if (run->options->save_samples)
        save_samples(&work, results);
    return true;
}
