#include "analysis/pricing.h"

#include "analysis/fit.h"
#include "analysis/statistics.h"
#include "pass/storage.h"

// Each fold is priced with a table fitted on the others. Folds are made of whole stretches of text, since neighbouring
// tokens resemble each other more than held-out text will.
enum { FOLDS = 2, STRETCHES_PER_WINDOW = 2 };

static CellSample select_rows(const CellSample *sample, int64_t window_length, int fold, bool inside) {
    CellSample part = cell_sample_new(sample->vectors.rows, (int)sample->vectors.cols);
    size_t bytes = sample->vectors.cols * sizeof(float);
    int64_t count = 0;
    for (int64_t row = 0; row < sample->vectors.rows; row++) {
        int64_t stretch = sample->windows[row] + sample->positions[row] * (int64_t)STRETCHES_PER_WINDOW / window_length;
        if ((stretch % FOLDS == fold) != inside)
            continue;
        memcpy(matrix_at(part.vectors, count, 0), matrix_at(sample->vectors, row, 0), bytes);
        memcpy(matrix_at(part.gradients, count++, 0), matrix_at(sample->gradients, row, 0), bytes);
    }
    part.vectors.rows = part.gradients.rows = count;
    return part;
}

// Adds the fold's KL, and its squared error summed over its vectors.
static void price_fold(Price *prices, Device *host, const Sweep *sweep, bool after_rope, FittedTable table,
                       const CellSample *fold) {
    int size = sweep->config->head_size;
    int64_t rows = fold->vectors.rows;
    g_auto(Arena) arena = arena_new(host);
    DeviceTable loaded = table_upload(&arena, table);
    Matrix coded = arena_matrix(&arena, TYPE_F32, rows, size), coded_error = arena_matrix(&arena, TYPE_F32, rows, size);
    Matrix error = arena_matrix(&arena, TYPE_F32, rows, size);
    float *effects = arena_allocate(&arena, 2 * rows * sizeof *effects), *squares = effects + rows;
    if (arena.exhausted)
        g_error("out of memory");
    linear_apply(host, coded, fold->vectors, &loaded.forward, false);
    for (int index = sweep->plain_count; index < (int)sweep->formats->len; index++) {
        Format format = sweep_format(sweep, index);
        if (format.after_rope != after_rope)
            continue;
        host->ops.quantize(host, &(Quantize){coded_error, coded, &format, size, true, 0});
        host->ops.matmul(host, error, coded_error, &loaded.inverse.weights, NULL, false);
        host->ops.head_dots(host, effects, error, fold->gradients, size);
        host->ops.head_dots(host, squares, error, error, size);
        for (int64_t row = 0; row < rows; row++) {
            prices[index].kl += (double)effects[row] * effects[row] / 2;
            prices[index].mse += squares[row];
        }
    }
}

static void fit_and_price(Price *prices, FittedTable table, Device *host, const Sweep *sweep, bool after_rope,
                          const CellSample *sample, int64_t window_length) {
    for (int fold = 0; fold < FOLDS; fold++) {
        g_auto(CellSample) held = select_rows(sample, window_length, fold, true);
        g_auto(CellSample) rest = select_rows(sample, window_length, fold, false);
        if (held.vectors.rows == 0)
            continue;
        fit_table(table, host, rest.vectors, rest.gradients);
        price_fold(prices, host, sweep, after_rope, table, &held);
    }
    fit_table(table, host, sample->vectors, sample->gradients);
}

void price_cell(Price *prices, float *tables, Device *host, const Sweep *sweep, Cell cell, const CellSample *sample,
                Matrix rope_table) {
    int size = sweep->config->head_size;
    for (guint index = sweep->plain_count; index < sweep->formats->len; index++)
        prices[index] = (Price){0, 0, NAN};
    for (int after_rope = 0; after_rope < 2; after_rope++) {
        if (!sweep_needs_tables(sweep, after_rope))
            continue;
        g_auto(CellSample) turned = {0};
        CellSample view = *sample;
        if (cell.side == SIDE_KEYS && !after_rope) {
            turned = cell_sample_new(sample->vectors.rows, size);
            Rope values = rope_of(sweep->config, cell.layer, rope_table, sample->positions, TURN_VALUE_BACK);
            Rope gradients = rope_of(sweep->config, cell.layer, rope_table, sample->positions, TURN_GRADIENT_BACK);
            host->ops.rope(host, view.vectors = turned.vectors, sample->vectors, &values);
            host->ops.rope(host, view.gradients = turned.gradients, sample->gradients, &gradients);
        }
        fit_and_price(prices, table_at(tables, after_rope, size), host, sweep, after_rope, &view, rope_table.rows);
    }
    for (guint index = sweep->plain_count; index < sweep->formats->len; index++)
        prices[index].mse /= (double)(MAX(sample->vectors.rows, 1) * size);
}

void hedge_prices(Sweep *sweep) {
    const double share = 0.1;
    int cells = cell_count(sweep->config);
    g_autofree float *of_side = g_new(float, cells / SIDE_COUNT);
    for (int format = sweep->plain_count; format < (int)sweep->formats->len; format++)
        for (Side side = 0; side < SIDE_COUNT; side++) {
            for (int cell = 0, count = 0; cell < cells; cell++)
                if (cell_at(sweep->config, cell).side == side)
                    of_side[count++] = (float)sweep_price(sweep, cell, format)->kl;
            floats_sort(of_side, cells / SIDE_COUNT);
            double hedge = share * sorted_quantile(of_side, cells / SIDE_COUNT, 0.5);
            for (int cell = 0; cell < cells; cell++)
                sweep_price(sweep, cell, format)->kl += cell_at(sweep->config, cell).side == side ? hedge : 0;
        }
}
