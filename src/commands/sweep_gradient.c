#include <omp.h>

#include "analysis/pricing.h"
#include "base/random.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "cluster/transfer.h"
#include "commands/precision.h"
#include "commands/sweeps.h"
#include "kernels/devices.h"
#include "output/sweep_results.h"
#include "pass/capture.h"

typedef struct {
    Run *run;
    Sweep *sweep;
    int capacity, window;
    Reservoir *reservoirs; // [cell]; after the exchange only a cell's owner has any of it
    Matrix rope_table;
} Work;

static void work_clear(Work *work) {
    for (int cell = 0; cell < cell_count(work->sweep->config); cell++)
        reservoir_clear(&work->reservoirs[cell]);
    g_free(work->reservoirs);
    g_free(work->rope_table.data);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Work, work_clear)

static uint64_t window_key(const Work *work, Draws draws) {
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
                             random_key(window_key(work, DRAWS_SAMPLE), cell));
    }
}

static bool capture_task(void *result, int window, void *context, GError **error) {
    Work *work = context;
    work->window = window;
    Capture capture = {window_key(work, DRAWS_PROBE),
                       work->sweep->spared,
                       (const Format *)work->sweep->formats->data,
                       work->sweep->plain_count,
                       work->run->options->scratch,
                       take_vectors,
                       work,
                       &work->sweep->shortlist,
                       (Spot *)((Price *)result + cell_count(work->sweep->config) * work->sweep->plain_count)};
    return capture_window(result, work->run->engine, run_mixed_window(work->run, SET_FIT, window), &capture, error);
}

static bool capture_all(Work *work, GError **error) {
    Sweep *sweep = work->sweep;
    int windows = run_mixed_count(work->run, SET_FIT), texts = (int)samples_count(&work->run->inputs.sets[SET_FIT]);
    int formats = sweep->plain_count, count = cell_count(sweep->config) * formats;
    size_t bytes = count * sizeof(Price) + cell_count(sweep->config) * sizeof(Spot);
    g_autofree char *prices = tasks_run(&(Phase){"capture", windows, bytes, capture_task, work}, error);
    if (prices)
        sweep_take_spots(sweep, prices + count * sizeof(Price), bytes, windows);
    for (int i = 0; prices && i < count; i++) {
        Price mean = {0};
        for (int window = 0; window < windows; window++) {
            Price price = ((const Price *)(prices + window * bytes))[i];
            mean = (Price){mean.mse + (window < texts ? price.mse / texts : 0), mean.kl + price.kl / windows,
                           mean.kl_all_reads + price.kl_all_reads / windows};
        }
        *sweep_price(sweep, i / formats, i % formats) = mean;
    }
    return prices != NULL;
}

static int owner_of(int cell) {
    return cell % cluster_size();
}

static void exchange(Work *work) {
    for (int cell = 0; cell < cell_count(work->sweep->config) && cluster_size() > 1; cell++) {
        Reservoir *own = &work->reservoirs[cell];
        bool owns = owner_of(cell) == cluster_rank();
        g_autoptr(GBytes) others = transfer_gather(own->records, owns ? 0 : reservoir_bytes(own), owner_of(cell));
        reservoir_merge(own, g_bytes_get_data(others, NULL), g_bytes_get_size(others));
        if (!owns)
            reservoir_clear(own);
    }
}

// A cell's result is its prices, [format], then its tables before and after RoPE.
static size_t prices_bytes(const Sweep *sweep) {
    return sweep->formats->len * sizeof(Price);
}

static size_t cell_result_bytes(const Sweep *sweep) {
    return prices_bytes(sweep) + 2 * table_floats(sweep->config->head_size) * sizeof(float);
}

// A rank's one task is all of its own cells, a thread to a cell.
static bool price_task(void *result, int rank, void *context, GError **error) {
    const Work *work = context;
    const Sweep *sweep = work->sweep;
    int cells = cell_count(sweep->config), ranks = cluster_size();
    static GMutex gpu_lock;
    Device *gpu = work->run->binding.device->is_gpu ? work->run->binding.device : NULL;
    GError *first_error = NULL;
#pragma omp parallel
    {
        Pricer pricer = {.device_lock = gpu ? &gpu_lock : NULL};
        pricer.host = device_open("cpu", 0, &pricer.error);
        pricer.device = gpu ? gpu : pricer.host;
#pragma omp for schedule(dynamic)
        for (int cell = rank; cell < cells; cell += ranks) {
            char *own = (char *)result + cell / ranks * cell_result_bytes(sweep);
            g_auto(CellSample) sample = reservoir_sample(&work->reservoirs[cell]);
            if (!pricer.error)
                price_cell((Price *)own, (float *)(own + prices_bytes(sweep)), &pricer, sweep,
                           cell_at(sweep->config, cell), &sample, work->rope_table);
            if (omp_get_thread_num() == 0)
                tasks_report((double)cell / cells);
        }
        if (!pricer.error)
            device_finish(pricer.host, &pricer.error);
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
    size_t task_bytes = divide_up(cells, ranks) * cell_result_bytes(sweep),
           table_bytes = table_floats(config->head_size) * sizeof(float);
    g_autofree char *results = tasks_run(&(Phase){"sweep", ranks, task_bytes, price_task, work}, error);
    if (!results)
        return false;
    char *tables[2];
    for (int after_rope = 0; after_rope < 2; after_rope++) {
        tables[after_rope] = sweep_needs_tables(sweep, after_rope) ? g_malloc(cells * table_bytes) : NULL;
        sweep->tables[after_rope] =
            tables[after_rope] ? g_bytes_new_take(tables[after_rope], cells * table_bytes) : NULL;
    }
    for (int cell = 0; cell < cells; cell++) {
        const char *own = results + owner_of(cell) * task_bytes + cell / ranks * cell_result_bytes(sweep);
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
            bool sends = owner_of(cell) == cluster_rank() && rank != cluster_rank();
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

bool sweep_by_gradient(Sweep *sweep, Run *run, Results *results, GError **error) {
    const ModelConfig *config = sweep->config;
    g_auto(Work) work = {.run = run,
                         .sweep = sweep,
                         .capacity = SAMPLE_ROWS_PER_VALUE * config->head_size,
                         .reservoirs = g_new0(Reservoir, cell_count(config))};
    do {
        for (int cell = 0; cell < cell_count(config); cell++) {
            reservoir_clear(&work.reservoirs[cell]);
            work.reservoirs[cell] = reservoir_new(config->head_size, work.capacity);
        }
        if (!capture_all(&work, error))
            return false;
    } while (!sweep_is_finite(sweep, sweep->plain_count) && precision_retreat(run, "the gradients", error));
    if (!sweep_is_finite(sweep, sweep->plain_count))
        return false;
    exchange(&work);
    if (sweep->plain_count < (int)sweep->formats->len && !price_all(&work, error))
        return false;
    if (run->options->save_samples)
        save_samples(&work, results);
    return true;
}
