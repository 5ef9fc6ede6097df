#include "analysis/sweep.h"

Sweep sweep_new(const ModelConfig *config, const GArray *allowed, Spared spared) {
    Sweep sweep = {.config = config,
                   .spared = spared,
                   .formats = g_array_new(FALSE, FALSE, sizeof(Format)),
                   .choices = g_array_new(FALSE, FALSE, sizeof(int))};
    for (int width = 0; width < MSE_WIDTHS; width++)
        format_list_add(sweep.formats, (Format){.kind = FORMAT_MINMAX, .bits = 2 << width});
    // llama.cpp's q4_0, with smaller groups if the head size demands them.
    int group = MIN(32, config->head_size & -config->head_size);
    if (allowed)
        format_list_add(sweep.formats, (Format){.kind = FORMAT_ABSMAX, .bits = 4, .group = group, .rotated = true});
    for (guint i = 0; allowed && i < allowed->len; i++)
        if (g_array_index(allowed, Format, i).kind != FORMAT_FITTED)
            format_list_add(sweep.formats, g_array_index(allowed, Format, i));
    sweep.plain_count = (int)sweep.formats->len;
    for (guint i = 0; allowed && i < allowed->len; i++)
        g_array_append_vals(sweep.choices, &(int){format_list_add(sweep.formats, g_array_index(allowed, Format, i))},
                            1);
    size_t count = cell_count(config) * sweep.formats->len;
    sweep.prices = g_new(Price, count);
    for (size_t i = 0; i < count; i++)
        sweep.prices[i] = (Price){NAN, NAN, NAN};
    if (allowed) {
        sweep.shortlist = shortlist_of(config);
        sweep.spot_prices = g_new0(SpotPrices, cell_count(config));
    }
    return sweep;
}

void sweep_clear(Sweep *sweep) {
    g_clear_pointer(&sweep->formats, g_array_unref);
    g_clear_pointer(&sweep->choices, g_array_unref);
    g_clear_pointer(&sweep->prices, g_free);
    g_clear_pointer(&sweep->gradient_kl, g_free);
    g_clear_pointer(&sweep->spot_prices, g_free);
    fp8_scales_clear(&sweep->fp8);
    for (size_t i = 0; i < G_N_ELEMENTS(sweep->tables); i++)
        g_clear_pointer(&sweep->tables[i], g_bytes_unref);
}

bool sweep_is_finite(const Sweep *sweep, int count) {
    for (int cell = 0; cell < cell_count(sweep->config); cell++)
        for (const Price *price = sweep_price(sweep, cell, 0); price < sweep_price(sweep, cell, count); price++) {
            bool has_all_reads = price < sweep_price(sweep, cell, sweep->plain_count);
            if (!isfinite(price->mse +
                          (sweep_is_priced(sweep) ? price->kl + (has_all_reads ? price->kl_all_reads : 0) : 0)))
                return false;
        }
    return true;
}

void sweep_take_spots(Sweep *sweep, const void *spots, size_t stride, int windows) {
    int cells = cell_count(sweep->config);
    g_autofree const Spot **by_window = g_new(const Spot *, windows);
    memset(sweep->spot_prices, 0, cells * sizeof *sweep->spot_prices);
    for (int window = 0; window < windows; window++) {
        by_window[window] = (const Spot *)((const char *)spots + window * stride);
        for (int cell = 0; cell < cells; cell++)
            for (int format = 0; format < sweep->shortlist.count; format++) {
                sweep->spot_prices[cell].stored[format] += by_window[window][cell].prices.stored[format] / windows;
                sweep->spot_prices[cell].queries[format] += by_window[window][cell].prices.queries[format] / windows;
            }
    }
    fp8_scales_clear(&sweep->fp8);
    sweep->fp8 = fp8_scales_fit(sweep->config, by_window, windows);
}

bool sweep_needs_tables(const Sweep *sweep, bool after_rope) {
    for (guint format = sweep->plain_count; format < sweep->formats->len; format++)
        if (sweep_format(sweep, (int)format).after_rope == after_rope)
            return true;
    return false;
}

double sweep_entry_mse(const Sweep *sweep, Entry entry, int width) {
    double sum = 0;
    for (Side side = entry.first; side <= entry.last; side++)
        sum += sweep_price(sweep, entry_cell(sweep->config, entry, side), width)->mse;
    return sum;
}

static double price_of_storing(const Sweep *sweep, const Arm *arm, int cell) {
    bool spares = arm->spared.sinks == sweep->spared.sinks && arm->spared.recent == sweep->spared.recent;
    for (int format = 0; format < (int)sweep->formats->len; format++)
        if (format_equal(sweep_format(sweep, format), arm->formats[cell]))
            return spares ? sweep_price(sweep, cell, format)->kl : sweep_price(sweep, cell, format)->kl_all_reads;
    int place = shortlist_find(&sweep->shortlist, arm->formats[cell]);
    return place < 0 ? NAN : sweep->spot_prices[cell].stored[place];
}

double sweep_predict_cell(const Sweep *sweep, const Arm *arm, int cell) {
    if (arm->formats[cell].kind == FORMAT_EXACT)
        return 0;
    int place = shortlist_find(&sweep->shortlist, arm->query_format);
    bool rounds_queries = place >= 0 && cell_at(sweep->config, cell).side == SIDE_KEYS;
    return price_of_storing(sweep, arm, cell) + (rounds_queries ? sweep->spot_prices[cell].queries[place] : 0);
}

double sweep_predict(const Sweep *sweep, const Arm *arm) {
    double sum = 0;
    for (int cell = 0; cell < cell_count(sweep->config); cell++)
        sum += sweep_predict_cell(sweep, arm, cell);
    return sum;
}

void sweep_equip(const Sweep *sweep, Arm *arm) {
    arm->spared = sweep->spared;
    if (!arm_fixed_bytes(arm) || (!sweep->tables[0] && !sweep->tables[1]))
        return;
    if (!sweep->tables[0] || !sweep->tables[1]) {
        arm->tables = g_bytes_ref(sweep->tables[0] ? sweep->tables[0] : sweep->tables[1]);
        return;
    }
    size_t bytes = table_floats(sweep->config->head_size) * sizeof(float), total = cell_count(sweep->config) * bytes;
    char *mixed = g_malloc(total);
    for (int cell = 0; cell < cell_count(sweep->config); cell++) {
        const char *tables = g_bytes_get_data(sweep->tables[arm->formats[cell].after_rope], NULL);
        memcpy(mixed + cell * bytes, tables + cell * bytes, bytes);
    }
    arm->tables = g_bytes_new_take(mixed, total);
}

Arm *sweep_plan_by_threshold(const Sweep *sweep, double threshold) {
    Arm *plan = arm_uniform("plan", sweep->config, sweep_format(sweep, MSE_AT_8), sweep_format(sweep, MSE_AT_8));
    for (int number = 0; number < cell_count(sweep->config); number++) {
        Cell cell = cell_at(sweep->config, number);
        if (sweep_entry_mse(sweep, entry_of(sweep->config, cell), MSE_AT_4) < threshold)
            plan->formats[number] = sweep_format(sweep, MSE_AT_4);
    }
    return plan;
}
