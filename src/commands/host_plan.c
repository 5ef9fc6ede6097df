#include "commands/host_plan.h"

#include "analysis/reservoir.h"
#include "cache/fitted.h"
#include "pass/slots.h"

// Code that has not run yet, stacks, scores and the results file.
enum { PROGRAM_BYTES = 24 << 20 };

// A page table has 8 bytes for 4 KiB, and may outlive the pages.
enum { BYTES_PER_PAGE_TABLE_BYTE = 512 };

// The sweep holds two tables a cell, which are copied as a task's result, a journal's record and a plan's.
enum { TABLE_COPIES = 8 };

// While a thread prices a cell: its sample, turned, transformed and rounded.
enum { PRICING_COPIES = 4 };

// Any rank may come to run all windows.
static size_t sample_bytes(const Run *run, int64_t fit_rows) {
    const ModelConfig *config = &run->inputs.config;
    size_t rows = MIN(SAMPLE_ROWS_PER_VALUE * config->head_size + 1, fit_rows * run_mixed_count(run, SET_FIT));
    size_t of_cell = rows * (sizeof(Record *) + sizeof(Record) + 2 * config->head_size * sizeof(float));
    size_t of_tables = TABLE_COPIES * table_floats(config->head_size) * sizeof(float);
    size_t handed_over = 2 * fit_rows * side_width(config, SIDE_VALUES) * sizeof(float);
    // To be saved, every cell's sample reaches every rank, and is copied into the results.
    int copies = run->options->save_samples ? 2 : 1;
    return cell_count(config) * (copies * of_cell + of_tables) + handed_over +
           MIN(run->binding.threads, cell_count(config)) * PRICING_COPIES * of_cell;
}

HostPlan host_plan(const Run *run, const Engine *engine, int64_t fit_rows) {
    const ModelConfig *config = &run->inputs.config;
    HostPlan plan = {.loading = slots_staging_bytes(engine) +
                                checkpoint_file_bytes(engine->model->checkpoint) / BYTES_PER_PAGE_TABLE_BYTE};
    if (run->needs_backward)
        plan.samples = sample_bytes(run, fit_rows);
    if (run->needs_backward && !run->options->scratch)
        plan.inputs = config->layers * fit_rows * config->width * sizeof(float);
    plan.all = PROGRAM_BYTES + plan.loading + plan.samples + plan.inputs;
    return plan;
}
