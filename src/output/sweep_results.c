#include "output/sweep_results.h"

#include "cache/plugin.h"
#include "output/results_file.h"

#define CELL_DIMENSIONS(config, ...)                                                                                   \
    DIMENSIONS({"layer", (config)->cached_count}, head_dimension(config), {"side", SIDE_COUNT}, __VA_ARGS__)

static const struct {
    const char *path, *units;
    size_t offset;
} price_columns[] = {{"/sweep/mse", "mean squared error per value", offsetof(Price, mse)},
                     {"/sweep/kl", "nats", offsetof(Price, kl)},
                     {"/sweep/kl_all_reads", "nats", offsetof(Price, kl_all_reads)}};

static const char *const table_paths[] = {"/sweep/tables", "/sweep/tables_post"};

Dimension head_dimension(const ModelConfig *config) {
    return (Dimension){config_has_latent(config) ? "part" : "head", side_heads(config, SIDE_VALUES)};
}

// Copies `bytes` for each cell between kvcal's order of cells and the stored one.
static void reorder(void *to, const void *from, const ModelConfig *config, size_t bytes, bool storing) {
    for (int cell = 0; cell < cell_count(config); cell++) {
        int stored = cell_stored_number(config, cell);
        memcpy((char *)to + (storing ? stored : cell) * bytes, (const char *)from + (storing ? cell : stored) * bytes,
               bytes);
    }
}

static double *stored_price(double *values, const Sweep *sweep, size_t index) {
    size_t formats = sweep->formats->len;
    return &values[cell_stored_number(sweep->config, (int)(index / formats)) * formats + index % formats];
}

// NaN until they are filled, which the gaps never are.
static double *add_prices(Results *results, const ModelConfig *config, int64_t formats, const char *path,
                          const char *units) {
    double *values =
        results_add_numbers(results, path, ELEMENT_F64, units, CELL_DIMENSIONS(config, {"format", formats}));
    for (int64_t i = 0; i < cell_stored_count(config) * formats; i++)
        values[i] = NAN;
    return values;
}

static const char *const spot_paths[] = {"/sweep/engines/kl", "/sweep/engines/query_kl"};

static double *spot_price(const Sweep *sweep, size_t path, int cell, int format) {
    return &(path ? sweep->spot_prices[cell].queries : sweep->spot_prices[cell].stored)[format];
}

static void add_spot_prices(Results *results, const Sweep *sweep) {
    const ModelConfig *config = sweep->config;
    const Shortlist *list = &sweep->shortlist;
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    for (int format = 0; format < list->count; format++)
        g_ptr_array_add(names, format_name(list->formats[format]));
    results_add_texts(results, "/sweep/engines/formats", "format", names);
    for (size_t path = 0; path < G_N_ELEMENTS(spot_paths); path++) {
        double *values = add_prices(results, config, list->count, spot_paths[path], "nats");
        for (int cell = 0; cell < cell_count(config); cell++)
            for (int format = 0, side = cell_at(config, cell).side; format < list->count; format++)
                if (path ? side == SIDE_KEYS && list->serves[format][ROLE_QUERIES] : list->serves[format][side])
                    values[cell_stored_number(config, cell) * list->count + format] =
                        *spot_price(sweep, path, cell, format);
    }
}

static bool read_spot_prices(Sweep *sweep, const char *file, GError **error) {
    int formats = sweep->shortlist.count, count = cell_stored_count(sweep->config) * formats;
    g_autofree double *values = g_new0(double, count);
    for (size_t path = 0; path < G_N_ELEMENTS(spot_paths); path++) {
        if (!results_file_read(values, file, spot_paths[path], ELEMENT_F64, count, error))
            return false;
        for (int cell = 0; cell < cell_count(sweep->config); cell++)
            for (int format = 0; format < formats; format++)
                *spot_price(sweep, path, cell, format) =
                    values[cell_stored_number(sweep->config, cell) * formats + format];
    }
    return true;
}

static json_t *describe(const Sweep *sweep) {
    json_t *choices = json_array(), *windows = json_array();
    for (guint choice = 0; choice < sweep->choices->len; choice++) {
        g_autofree char *name = format_name(sweep_format(sweep, sweep_choice(sweep, (int)choice)));
        json_array_append_new(choices, json_string(name));
    }
    for (int layer = 0; layer < sweep->config->layers; layer++)
        json_array_append_new(windows, config_layer_is_cached(sweep->config, layer)
                                           ? json_integer(sweep->config->windows[layer])
                                           : json_null());
    return json_pack("{so si si si si so ss*}", "choices", choices, "sinks", sweep->spared.sinks, "recent",
                     sweep->spared.recent, "kv_heads", sweep->config->kv_heads, "head_size", sweep->config->head_size,
                     "sliding_windows", windows, "plugin_sha256", plugin_hash());
}

void results_add_sweep(Results *results, const Sweep *sweep) {
    const ModelConfig *config = sweep->config;
    int formats = (int)sweep->formats->len, size = config->head_size;
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    for (int format = 0; format < formats; format++)
        g_ptr_array_add(names, format_name(sweep_format(sweep, format)));
    results_add_texts(results, "/sweep/formats", "format", names);
    for (size_t column = 0; column < (sweep_is_priced(sweep) ? G_N_ELEMENTS(price_columns) : 1); column++) {
        double *values = add_prices(results, config, formats, price_columns[column].path, price_columns[column].units);
        for (int i = 0; i < cell_count(config) * formats; i++)
            *stored_price(values, sweep, i) = G_STRUCT_MEMBER(double, &sweep->prices[i], price_columns[column].offset);
    }
    if (sweep->gradient_kl)
        reorder(add_prices(results, config, formats, "/sweep/kl_gradient", "nats"), sweep->gradient_kl, config,
                formats * sizeof(double), true);
    for (size_t i = 0; i < G_N_ELEMENTS(table_paths); i++)
        if (sweep->tables[i])
            reorder(results_add_numbers(results, table_paths[i], ELEMENT_F32, "rows: centre, forward, inverse",
                                        CELL_DIMENSIONS(config, {"row", 2 * size + 1}, {"value", size})),
                    g_bytes_get_data(sweep->tables[i], NULL), config, table_floats(size) * sizeof(float), true);
    if (sweep_is_priced(sweep)) {
        add_spot_prices(results, sweep);
        json_object_set_new(results->summary, "sweep", describe(sweep));
    }
}

void results_add_samples(Results *results, const ModelConfig *config, const CellSample *samples, int capacity) {
    const Dimension *rows = CELL_DIMENSIONS(config, {"sample", capacity});
    const Dimension *values = CELL_DIMENSIONS(config, {"sample", capacity}, {"value", config->head_size});
    float *vectors =
        results_add_numbers(results, "/samples/vectors", ELEMENT_F32, "as cached, keys after RoPE", values);
    float *gradients =
        results_add_numbers(results, "/samples/gradients", ELEMENT_F32, "square root of nats, per unit", values);
    int32_t *windows = results_add_numbers(results, "/samples/windows", ELEMENT_I32, "row of /samples/tokens", rows);
    int32_t *positions = results_add_numbers(results, "/samples/positions", ELEMENT_I32, "position", rows);
    for (int64_t i = 0; i < (int64_t)cell_stored_count(config) * capacity; i++)
        windows[i] = positions[i] = -1;
    for (int cell = 0; cell < cell_count(config); cell++) {
        const CellSample *sample = &samples[cell];
        size_t first = (size_t)cell_stored_number(config, cell) * capacity, bytes = matrix_bytes(sample->vectors);
        memcpy(vectors + first * config->head_size, sample->vectors.data, bytes);
        memcpy(gradients + first * config->head_size, sample->gradients.data, bytes);
        for (int row = 0; row < sample->vectors.rows; row++) {
            windows[first + row] = sample->windows[row];
            positions[first + row] = sample->positions[row];
        }
    }
}

static bool read_description(Sweep *sweep, ModelConfig *config, json_t *description) {
    json_t *choices, *windows, *item;
    Spared spared;
    size_t i;
    if (json_unpack(description, "{so si si si si so}", "choices", &choices, "sinks", &spared.sinks, "recent",
                    &spared.recent, "kv_heads", &config->kv_heads, "head_size", &config->head_size, "sliding_windows",
                    &windows) != 0 ||
        MIN(spared.sinks, spared.recent) < 0 || config->kv_heads < 1 ||
        side_heads(config, SIDE_VALUES) < config->kv_heads || side_heads(config, SIDE_VALUES) > HEADS_MAX ||
        config->head_size < 8 || config->head_size > HEAD_SIZE_MAX || json_array_size(windows) < 1 ||
        json_array_size(windows) > LAYERS_MAX)
        return false;

    json_array_foreach(windows, i, item)
        config_add_layer(config, !json_is_null(item), (int)CLAMP(json_integer_value(item), 0, INT32_MAX));
    if (!config->cached_count || !config->family)
        return false;
    g_autoptr(GArray) allowed = g_array_new(FALSE, FALSE, sizeof(Format));
    json_array_foreach(choices, i, item) {
        Format format;
        if (!json_is_string(item) || !format_parse(&format, json_string_value(item), NULL))
            return false;
        format_list_add(allowed, format);
    }
    *sweep = sweep_new(config, allowed, spared);
    return sweep_is_priced(sweep);
}

bool sweep_read(Sweep *sweep, ModelConfig *config, const char *folder, json_t *summary, GError **error) {
    json_t *description = json_object_get(summary, "sweep");
    if (!description)
        return fail_input(error, "%s holds no prices; they come from calibrate with --sensitivity gradient or exact",
                          folder);
    const char *plugin = json_member_text(description, "plugin_sha256", NULL);
    if (plugin && g_strcmp0(plugin, plugin_hash()) != 0)
        return fail_input(error, "%s was priced with a plug-in; give --plugin that same file, whose SHA-256 is %s",
                          folder, plugin);
    config->latent.parts = json_member_count(summary, "latent_parts");
    config->family = family_find(json_member_text(summary, "model_type", ""), NULL);
    if (!read_description(sweep, config, description))
        return fail_input(error, "the sweep in %s/summary.json is damaged", folder);
    g_autofree char *path = g_build_filename(folder, "results.h5", NULL);
    int64_t count = (int64_t)cell_count(config) * sweep->formats->len;
    int64_t stored_count = (int64_t)cell_stored_count(config) * sweep->formats->len;
    g_autofree double *values = g_new0(double, stored_count);
    for (size_t column = 0; column < G_N_ELEMENTS(price_columns); column++) {
        if (!results_file_read(values, path, price_columns[column].path, ELEMENT_F64, stored_count, error))
            return false;
        for (int64_t i = 0; i < count; i++)
            G_STRUCT_MEMBER(double, &sweep->prices[i], price_columns[column].offset) = *stored_price(values, sweep, i);
    }
    if (!sweep_is_finite(sweep, (int)sweep->formats->len))
        return fail_input(error, "%s holds prices that are not finite", path);
    if (!read_spot_prices(sweep, path, error))
        return false;
    for (size_t i = 0; i < G_N_ELEMENTS(table_paths); i++) {
        if (!sweep_needs_tables(sweep, i))
            continue;
        int64_t floats = cell_count(config) * table_floats(config->head_size);
        int64_t stored_floats = cell_stored_count(config) * table_floats(config->head_size);
        g_autofree float *stored = g_new(float, stored_floats);
        if (!results_file_read(stored, path, table_paths[i], ELEMENT_F32, stored_floats, error))
            return false;
        float *tables = g_new(float, floats);
        reorder(tables, stored, config, table_floats(config->head_size) * sizeof(float), false);
        sweep->tables[i] = g_bytes_new_take(tables, floats * sizeof(float));
    }
    return true;
}
