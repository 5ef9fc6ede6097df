#include <stdckdint.h>

#include "base/log.h"
#include "cache/arm_list.h"
#include "cluster/cluster.h"
#include "commands/commands.h"
#include "commands/delivery.h"
#include "commands/run.h"
#include "commands/size_measured.h"
#include "output/claim.h"

// Of one sequence, in all linear-attention layers.
static int64_t state_bytes(const ModelConfig *config) {
    return (config->layers - config->cached_count) * delta_state_floats(&config->delta) * (int64_t)sizeof(float);
}

static json_t *describe_model(const Arm *reference) {
    const ModelConfig *config = reference->config;
    int sliding = 0, window = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        sliding += config->windows[layer] > 0;
        window = MAX(window, config->windows[layer]);
    }
    return json_pack("{si si si sI si si so* so* sI sI}", "layers", config->layers, "kv_heads", config->kv_heads,
                     "head_dim", config->head_size, "fp16_bytes_per_token", (json_int_t)arm_bytes(reference, 1),
                     "cached_layers", config->cached_count, "sliding_layers", sliding, "sliding_window",
                     sliding ? json_integer(window) : NULL, "latent_size",
                     config_has_latent(config) ? json_integer(side_width(config, SIDE_VALUES)) : NULL, "state_bytes",
                     (json_int_t)state_bytes(config), "max_positions", (json_int_t)config->rotary.longest);
}

static json_t *project(const GPtrArray *arms, const Options *options, GError **error) {
    g_autoptr(json_t) rows = json_array();
    for (guint i = 0; i < arms->len; i++) {
        const Arm *arm = arms->pdata[i];
        json_int_t bytes = arm_bytes(arm, options->length), fixed = arm_fixed_bytes(arm), total;
        if (ckd_mul(&total, bytes + state_bytes(arm->config), options->batch) || ckd_add(&total, total, fixed)) {
            error_set(error, EXIT_BAD_INPUT, "%s would hold more than 8 EiB; lower --batch or --length", arm->name);
            return NULL;
        }
        json_array_append_new(rows, json_pack("{ss sf si sI sI sI}", "arm", arm->name, "bits",
                                              arm_bits(arm, options->length), "length", options->length, "bytes", bytes,
                                              "fixed_bytes", fixed, "total_bytes", total));
    }
    return g_steal_pointer(&rows);
}

static void add_datasets(Results *results, const json_t *arms) {
    static const char *const columns[][2] = {
        {"bits", "bits a value"}, {"bytes", "bytes"}, {"fixed_bytes", "bytes"}, {"total_bytes", "bytes"}};
    size_t count = json_array_size(arms);
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    for (size_t i = 0; i < count; i++)
        g_ptr_array_add(names, (char *)json_member_text(json_array_get(arms, i), "arm", ""));
    results_add_texts(results, "/arms/names", "arm", names);
    for (size_t column = 0; column < G_N_ELEMENTS(columns); column++) {
        g_autofree char *path = g_strconcat("/arms/", columns[column][0], NULL);
        double *values =
            results_add_numbers(results, path, ELEMENT_F64, columns[column][1], DIMENSIONS({"arm", count}));
        for (size_t i = 0; i < count; i++)
            values[i] = json_member_number(json_array_get(arms, i), columns[column][0]);
    }
}

static bool add_projected(json_t *figures, const GPtrArray *arms, const Options *options, GError **error) {
    json_t *rows = project(arms, options, error);
    if (!rows)
        return false;
    const Arm *reference = arms->pdata[0];
    json_int_t batch = options->batch;
    json_object_update_new(figures, json_pack("{so s{sI si sI sI} so}", "config", describe_model(reference),
                                              "projection_only", "batch", batch, "tokens", options->length,
                                              "fp16_cache_bytes", batch * arm_bytes(reference, options->length),
                                              "state_bytes", batch * state_bytes(reference->config), "arms", rows));
    return true;
}

static void drop_unavailable(GPtrArray *arms, Results *results) {
    for (guint i = 0; i < arms->len; i++) {
        const Arm *arm = arms->pdata[i];
        g_autofree char *obstacle = arm_obstacle(arm);
        if (obstacle) {
            results_add_unavailable(results, arm->name, obstacle);
            g_ptr_array_remove_index(arms, i--);
        }
    }
}

// Rank 0 only. `text` becomes that of size.json.
static bool work_out(char **text, ResultFolder *folder, Options *options, GError **error) {
    g_auto(Inputs) inputs = inputs_new();
    if (!inputs_fetch_config(&inputs, options, error))
        return false;
    g_autofree char *title = inputs_model_title(&inputs, options);
    g_auto(Results) figures = results_new();
    json_object_update_new(figures.summary, json_pack("{ss ss ss?}", "kvcal_version", KVCAL_VERSION, "model", title,
                                                      "revision", inputs.model.commit));
    g_autoptr(GPtrArray) arms = arm_list_parse_for_sizes(options->arms, &inputs.config, error);
    if (!arms)
        return false;
    drop_unavailable(arms, &figures);
    if (!size_add_measured(figures.summary, arms, options->seed, error) ||
        !add_projected(figures.summary, arms, options, error))
        return false;
    *text = json_file_text(figures.summary);
    g_autoptr(GString) state = g_string_new(*text);
    delivery_name(folder, options, title, state);
    return folder_claim(folder, options->force, error);
}

bool command_size(Options *options, GError **error) {
    double started = clock_seconds();
    g_autofree char *text = NULL;
    g_auto(ResultFolder) folder = {0};
    if (!cluster_agree(!cluster_leads() || work_out(&text, &folder, options, error), error))
        return false;
    delivery_share(&folder);
    cluster_share_text(&text);
    g_auto(Results) results = results_new();
    json_object_update_new(results.summary, json_loads(text, 0, NULL));
    results_add_json(&results, "size.json", json_copy(results.summary));
    add_datasets(&results, json_object_get(results.summary, "arms"));
    delivery_describe(&results, options, started, json_pack("{ss}", "device", "cpu"));
    return delivery_finish(&folder, &results, NULL, error);
}
