#include "cache/plan.h"

#include "base/stored.h"
#include "cache/plugin.h"
#include "cache/tensor_file.h"
#include "model/checkpoint.h"

json_t *plan_to_json(const Arm *arm) {
    const ModelConfig *config = arm->config;
    json_t *layers = json_array();
    const char *plugin = NULL;
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        int place = config->cached_places[cell.layer];
        if (place == (int)json_array_size(layers))
            json_array_append_new(layers, json_pack("{si s[] s[]}", "layer", cell.layer, side_letter(SIDE_KEYS),
                                                    side_letter(SIDE_VALUES)));
        g_autofree char *name = format_name(arm->formats[number]);
        json_array_append_new(json_object_get(json_array_get(layers, place), side_letter(cell.side)),
                              json_string(name));
        plugin = arm->formats[number].plugin ? plugin_hash() : plugin;
    }
    g_autofree char *queries = arm->query_format.kind == FORMAT_EXACT ? NULL : format_name(arm->query_format);
    return json_pack("{si si so* si si ss* ss* so}", "format_version", FORMAT_VERSION, "head_size", config->head_size,
                     "latent_parts", config_has_latent(config) ? json_integer(config->latent.parts) : NULL, "sinks",
                     arm->spared.sinks, "recent", arm->spared.recent, "query_format", queries, "plugin_sha256", plugin,
                     "layers", layers);
}

typedef struct {
    char name[64];
    Matrix values;
    int64_t rows; // 0 for a vector
} TableTensor;

enum { TABLE_TENSORS = 3 };

static TableTensor table_tensor(const ModelConfig *config, const float *tables, int number, int index) {
    static const char *const names[TABLE_TENSORS] = {"centre", "forward", "inverse"};
    FittedTable table = table_at(tables, number, config->head_size);
    const Matrix parts[TABLE_TENSORS] = {matrix_dense(table.centre, TYPE_F32, 1, config->head_size), table.forward,
                                         table.inverse};
    TableTensor tensor = {.values = parts[index], .rows = index ? config->head_size : 0};
    Cell cell = cell_at(config, number);
    g_snprintf(tensor.name, sizeof tensor.name, "layers.%d.%s.%d.%s", cell.layer, side_letter(cell.side), cell.head,
               names[index]);
    return tensor;
}

GBytes *plan_tables_file(const Arm *arm) {
    TensorFile file = tensor_file_new();
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        for (int index = 0; index < TABLE_TENSORS && arm->formats[cell].kind == FORMAT_FITTED; index++) {
            TableTensor tensor = table_tensor(arm->config, g_bytes_get_data(arm->tables, NULL), cell, index);
            tensor_file_add(&file, tensor.name, tensor.values);
        }
    return tensor_file_finish(&file);
}

static bool read_tables(Arm *arm, const char *folder, GError **error) {
    g_autoptr(Checkpoint) file = checkpoint_open_file(folder, "plan.safetensors", error);
    if (!file)
        return false;
    size_t bytes = cell_count(arm->config) * table_floats(arm->config->head_size) * sizeof(float);
    float *tables = g_try_malloc0(bytes);
    if (!tables)
        return fail_input(error, "the tables of the plan in %s need %zu MiB, and there is less memory", folder,
                          bytes >> 20);
    arm->tables = g_bytes_new_take(tables, bytes);
    for (int cell = 0; cell < cell_count(arm->config); cell++)
        for (int index = 0; index < TABLE_TENSORS && arm->formats[cell].kind == FORMAT_FITTED; index++) {
            TableTensor tensor = table_tensor(arm->config, tables, cell, index);
            Matrix stored;
            if (!checkpoint_tensor(file, &stored, tensor.name, tensor.rows, tensor.values.cols, error))
                return false;
            float *values = tensor.values.data;
            for (int64_t i = 0; i < stored.rows * stored.cols; i++) {
                values[i] = number_load(stored.data, stored.type, i);
                if (!isfinite(values[i]))
                    return fail_input(error, "the plan in %s is damaged: its table %s is not finite", folder,
                                      tensor.name);
            }
        }
    return true;
}

static bool read_formats(Arm *arm, json_t *plan, GError **error) {
    const ModelConfig *config = arm->config;
    json_int_t sinks, recent;
    json_t *layers;
    int head_size = json_member_count(plan, "head_size");
    if (!head_size || json_unpack(plan, "{sI sI so}", "sinks", &sinks, "recent", &recent, "layers", &layers) != 0)
        return fail_input(error, "this is not a plan: it needs head_size, sinks, recent and layers");
    if (MIN(sinks, recent) < 0 || MAX(sinks, recent) > SPARED_MAX)
        return fail_input(error, "a plan's sinks and recent must be from 0 to %d", SPARED_MAX);
    arm->spared = (Spared){(int)sinks, (int)recent};
    if (json_object_get(plan, "plugin_sha256") && !plugin_hash())
        return fail_input(error,
                          "the plan has formats of a plug-in, and none is loaded; kvcal-mpi takes it as --plugin");
    int parts = json_member_count(plan, "latent_parts");
    if (parts != config->latent.parts)
        return fail_input(error, "the plan caches a latent of %lld values, the model of %d",
                          (long long)parts * head_size, config->latent.parts * config->head_size);
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        json_t *layer = json_array_get(layers, config->cached_places[cell.layer]);
        json_t *heads = json_object_get(layer, side_letter(cell.side));
        if (json_array_size(layers) != (size_t)config->cached_count ||
            json_array_size(heads) != (size_t)side_heads(config, cell.side) || head_size != config->head_size)
            return fail_input(error,
                              "the plan has %zu layers of %zu KV heads of size %d, the model %d of %d of size %d",
                              json_array_size(layers), json_array_size(heads), head_size, config->cached_count,
                              side_heads(config, cell.side), config->head_size);
        if (json_integer_value(json_object_get(layer, "layer")) != cell.layer)
            return fail_input(error, "the plan lacks layer %d, which has a cache in this model", cell.layer);
        const char *name = json_string_value(json_array_get(heads, cell.head));
        if (!format_parse_for_plan(&arm->formats[number], name ? name : "", error))
            return false;
    }
    const char *queries = json_member_text(plan, "query_format", NULL);
    if (queries && !format_parse_for_plan(&arm->query_format, queries, error))
        return false;
    g_autofree char *obstacle = queries ? format_obstacle(arm->query_format, config_query_size(config), false) : NULL;
    return !obstacle || fail_input(error, "the queries cannot have %s: %s", queries, obstacle);
}

Arm *plan_read(const char *folder, const ModelConfig *config, GError **error) {
    g_autofree char *path = g_build_filename(folder, "plan.json", NULL);
    g_autoptr(json_t) plan = stored_json_read(path, error);
    if (!plan)
        return NULL;
    g_autoptr(Arm) arm = arm_reference(config);
    if (!read_formats(arm, plan, error)) {
        g_prefix_error(error, "%s: ", path);
        return NULL;
    }
    return !arm_fixed_bytes(arm) || read_tables(arm, folder, error) ? g_steal_pointer(&arm) : NULL;
}
