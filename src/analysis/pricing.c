#include "analysis/pricing.h"

#include "analysis/fit.h"
#include "analysis/statistics.h"
#include "pass/storage.h"

// Each of two folds is priced with a table fitted on the other. Folds are made of whole stretches of text, since
// neighbouring tokens resemble each other more than held-out text will.
enum { STRETCHES_PER_WINDOW = 2 };

static CellSample select_fold(const CellSample *sample, int64_t window_length, int fold) {
    CellSample part = cell_sample_new(sample->vectors.rows, (int)sample->vectors.cols);
    size_t bytes = sample->vectors.cols * sizeof(float);
    int64_t count = 0;
    for (int64_t row = 0; row < sample->vectors.rows; row++) {
        int64_t stretch = sample->windows[row] + sample->positions[row] * (int64_t)STRETCHES_PER_WINDOW / window_length;
        if (stretch % 2 != fold)
            continue;
        memcpy(matrix_at(part.vectors, count, 0), matrix_at(sample->vectors, row, 0), bytes);
        memcpy(matrix_at(part.gradients, count++, 0), matrix_at(sample->gradients, row, 0), bytes);
    }
    part.vectors.rows = part.gradients.rows = count;
    return part;
}

enum { DOT_EFFECT, DOT_SQUARE, DOT_COUNT };

// Which of a cell's two tables are meant.
typedef enum { BEFORE_ROPE = 1, AFTER_ROPE = 2 } Tables;

static bool has_table(const Sweep *sweep, int format, Tables which) {
    return which & (sweep_format(sweep, format).after_rope ? AFTER_ROPE : BEFORE_ROPE);
}

// Fills `dots`, [format][dot][row], for the formats that have this table.
static void measure_fold(float *dots, Pricer *pricer, const Sweep *sweep, Tables which, FittedTable table,
                         const CellSample *fold) {
    Device *device = pricer->device;
    [[maybe_unused]] g_autoptr(GMutexLocker) lock =
        pricer->device_lock ? g_mutex_locker_new(pricer->device_lock) : NULL;
    int size = sweep->config->head_size, count = (int)sweep->formats->len;
    int64_t rows = fold->vectors.rows;
    g_auto(Arena) arena = arena_new(device);
    DeviceTable loaded = table_upload(&arena, table);
    const Format *formats = arena_upload(&arena, sweep->formats->data, count * sizeof *formats);
    // One size for all folds, so that a GPU can use the blocks again.
    int64_t room = SAMPLE_ROWS_PER_VALUE * size;
    Matrix all = arena_matrix(&arena, TYPE_F32, 4 * room, size);
    Matrix results = arena_matrix(&arena, TYPE_F32, count * DOT_COUNT, room);
    results.cols = results.stride = rows;
    if (pricer->error || !arena_check(&arena, "a cell's sample", &pricer->error))
        return;
    Matrix gradients = matrix_rows(all, 0, rows), coded = matrix_rows(all, rows, rows);
    Matrix coded_error = matrix_rows(all, 2 * rows, rows), error = matrix_rows(all, 3 * rows, rows);
    device->ops.upload(device, gradients.data, fold->gradients.data, matrix_bytes(gradients));
    device->ops.upload(device, error.data, fold->vectors.data, matrix_bytes(error));
    linear_apply(device, coded, error, &loaded.forward, false);
    for (int index = sweep->plain_count; index < count; index++) {
        if (!has_table(sweep, index, which))
            continue;
        device->ops.quantize(
            device,
            &(Quantize){
                .out = coded_error, .in = coded, .formats = formats + index, .head_size = size, .difference = true});
        device->ops.matmul(device, error, coded_error, &loaded.inverse.weights, NULL, false);
        device->ops.head_dots(device, matrix_at(results, index * DOT_COUNT + DOT_EFFECT, 0), error, gradients, size);
        device->ops.head_dots(device, matrix_at(results, index * DOT_COUNT + DOT_SQUARE, 0), error, error, size);
    }
    device->ops.download(device, dots, results.data, matrix_bytes(results));
    device_finish(device, &pricer->error);
}

// Adds the fold's KL, and its squared error summed over its vectors.
static void price_fold(Price *prices, Pricer *pricer, const Sweep *sweep, Tables which, FittedTable table,
                       const CellSample *fold) {
    int64_t rows = fold->vectors.rows;
    g_autofree float *dots = g_malloc0_n(sweep->formats->len * DOT_COUNT * rows, sizeof *dots);
    measure_fold(dots, pricer, sweep, which, table, fold);
    for (int index = sweep->plain_count; index < (int)sweep->formats->len; index++)
        for (int64_t row = 0; row < rows && has_table(sweep, index, which); row++) {
            double effect = dots[(index * DOT_COUNT + DOT_EFFECT) * rows + row];
            prices[index].kl += effect * effect / 2;
            prices[index].mse += dots[(index * DOT_COUNT + DOT_SQUARE) * rows + row];
        }
}

void price_cell(Price *prices, float *tables, Pricer *pricer, const Sweep *sweep, Cell cell, const CellSample *sample,
                Matrix rope_table) {
    Device *host = pricer->host;
    int size = sweep->config->head_size;
    for (guint index = sweep->plain_count; index < sweep->formats->len; index++)
        prices[index] = (Price){0, 0, NAN};
    // RoPE does not turn values, so their two tables are one.
    bool shared = cell.side == SIDE_VALUES && sweep_needs_tables(sweep, false) && sweep_needs_tables(sweep, true);
    for (int after_rope = 0; after_rope < 2 - shared; after_rope++) {
        if (!sweep_needs_tables(sweep, after_rope))
            continue;
        Tables which = shared ? BEFORE_ROPE | AFTER_ROPE : after_rope ? AFTER_ROPE : BEFORE_ROPE;
        g_auto(CellSample) turned = {0};
        CellSample view = *sample;
        if (cell.side == SIDE_KEYS && !after_rope) {
            turned = cell_sample_new(sample->vectors.rows, size);
            Rope values = rope_of(sweep->config, cell.layer, rope_table, sample->positions, TURN_VALUE_BACK);
            Rope gradients = rope_of(sweep->config, cell.layer, rope_table, sample->positions, TURN_GRADIENT_BACK);
            host->ops.rope(host, view.vectors = turned.vectors, sample->vectors, &values);
            host->ops.rope(host, view.gradients = turned.gradients, sample->gradients, &gradients);
        }
        FittedTable table = table_at(tables, after_rope, size);
        g_auto(CellSample) first = select_fold(&view, rope_table.rows, 0),
                           second = select_fold(&view, rope_table.rows, 1);
        const CellSample *folds[] = {&first, &second};
        for (int held = 0; held < 2; held++)
            if (folds[held]->vectors.rows > 0) {
                fit_table(table, host, folds[!held]->vectors, folds[!held]->gradients);
                price_fold(prices, pricer, sweep, which, table, folds[held]);
            }
        fit_table(table, host, view.vectors, view.gradients);
    }
    if (shared)
        memcpy(table_at(tables, true, size).centre, tables, table_floats(size) * sizeof *tables);
    for (guint index = sweep->plain_count; index < sweep->formats->len; index++)
        prices[index].mse /= (double)(MAX(sample->vectors.rows, 1) * size);
}

void hedge_prices(Sweep *sweep) {
    const double share = 0.1;
    int cells = cell_count(sweep->config);
    g_autofree float *of_side = g_new(float, cells);
    for (int format = sweep->plain_count; format < (int)sweep->formats->len; format++)
        for (Side side = 0; side < SIDE_COUNT; side++) {
            int count = 0;
            for (int cell = 0; cell < cells; cell++)
                if (cell_at(sweep->config, cell).side == side)
                    of_side[count++] = (float)sweep_price(sweep, cell, format)->kl;
            floats_sort(of_side, count);
            double hedge = share * sorted_quantile(of_side, count, 0.5);
            for (int cell = 0; cell < cells; cell++)
                sweep_price(sweep, cell, format)->kl += cell_at(sweep->config, cell).side == side ? hedge : 0;
        }
}
