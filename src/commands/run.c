#include "commands/run.h"

#include <xxhash.h>

#include "base/log.h"
#include "base/stored.h"
#include "cluster/cluster.h"
#include "commands/delivery.h"
#include "commands/diagnosis.h"
#include "commands/precision.h"
#include "output/claim.h"

Run run_new(Options *options) {
    return (Run){.options = options,
                 .started = clock_seconds(),
                 .inputs = inputs_new(),
                 .texts = sources_titles(options->text),
                 .memory_plans = json_object()};
}

void run_clear(Run *run) {
    engine_close(run->engine);
    binding_clear(&run->binding);
    model_close(run->model);
    inputs_clear(&run->inputs);
    g_strfreev(run->texts);
    folder_clear(&run->folder);
    g_free(run->model_stamp);
    g_clear_pointer(&run->arms, g_ptr_array_unref);
    json_decref(run->memory_plans);
}

int64_t run_scored(const Run *run, Set set) {
    return set == SET_LONG ? MIN(run->options->scored, (run->options->length - 1) / 2) : run->options->scored;
}

Window run_mixed_window(const Run *run, Set text, int index) {
    int64_t count = samples_count(&run->inputs.sets[text]);
    return window_of(&run->inputs.sets[text + (index >= count)], index >= count ? index - count : index,
                     run->options->scored);
}

int run_mixed_count(const Run *run, Set text) {
    return (int)(samples_count(&run->inputs.sets[text]) + samples_count(&run->inputs.sets[text + 1]));
}

void results_add_unavailable(Results *results, const char *name, const char *reason) {
    if (!json_object_get(results->summary, "unavailable"))
        json_object_set_new(results->summary, "unavailable", json_array());
    json_array_append_new(json_object_get(results->summary, "unavailable"),
                          json_pack("{ss ss}", "arm", name, "reason", reason));
}

static bool check_tokens_hash(Run *run, GError **error) {
    uint64_t hash = 0;
    for (const Samples *set = run->inputs.sets; set < run->inputs.sets + SET_COUNT; set++) {
        hash = XXH3_64bits_withSeed(set->tokens->data, set->tokens->len * sizeof(int32_t), hash);
        hash = XXH3_64bits_withSeed(set->starts->data, set->starts->len * sizeof(int64_t), hash);
    }
    g_autofree char *expected = run->options->tokens_hash;
    run->options->tokens_hash = stored_hash_text(hash);
    return !expected || g_str_equal(expected, run->options->tokens_hash) ||
           fail_input(error,
                      "the tokens have hash %s, not the job's %s: the text, tokenizer or windows have changed; remove "
                      "tokens-hash from the job to run it anyway",
                      run->options->tokens_hash, expected);
}

bool run_open_model(Run *run, GError **error) {
    run->model = model_open(run->inputs.model.folder, &run->inputs.config, error);
    return run->model || diagnose_model(run->inputs.model.folder, HUB_WEIGHTS, error);
}

char *run_model_title(const Run *run) {
    return inputs_model_title(&run->inputs, run->options);
}

// A hub model's name has its commit.
static char *stamp_model(const Run *run) {
    if (run->inputs.model.commit)
        return g_strdup("");
    g_autofree char *path = g_build_filename(run->inputs.model.folder, "config.json", NULL), *config = NULL;
    g_file_get_contents(path, &config, NULL, NULL);
    return g_strconcat(checkpoint_stamp(run->model->checkpoint), config, NULL);
}

static bool prepare_on_leader(Run *run, Job job, Results *results, GString *state, GError **error) {
    if (!inputs_read(&run->inputs, run->options, error) || !check_tokens_hash(run, error) ||
        !job.prepare(job.context, run, results, state, error) ||
        !inputs_fetch(&run->inputs.model, &run->options->model, HUB_WEIGHTS, error) || !run_open_model(run, error))
        return false;
    run->model_stamp = stamp_model(run);
    g_string_append(state, run->model_stamp);
    g_autofree char *title = run_model_title(run);
    delivery_name(&run->folder, run->options, title, state);
    return (run->options->force || !job.extends || job.extends(&run->folder.is_extended, run, error)) &&
           folder_claim(&run->folder, run->options->force, error);
}

bool run_open_engine(Run *run, GError **error) {
    if (run->options->rank_memory > 0)
        run->binding.memory = (size_t)fmin(run->options->rank_memory, 0x1p60);
    const ModelConfig *config = &run->inputs.config;
    g_autofree char *title = run_model_title(run);
    g_autofree char *cells = config_has_latent(config)
                                 ? g_strdup_printf("a rotary key of %d and a latent of %d", config->head_size,
                                                   side_width(config, SIDE_VALUES))
                                 : g_strdup_printf("%d KV heads of size %d", config->kv_heads, config->head_size);
    log_say("%s: %s, %d %slayers x %s, on %d x %s with %d thread%s", title, config->family->model_type,
            config->cached_count, config->family->has_encoder ? "" : "cached ", cells, cluster_size(),
            run->binding.device->name, run->binding.threads, run->binding.threads == 1 ? "" : "s");
    log_detail("start-up: %.2f s", clock_seconds() - run->started);
    return precision_choose(run, error);
}

static bool prepare(Run *run, Job job, Results *results, GError **error) {
    g_autoptr(GString) state = g_string_new(NULL);
    if (!cluster_agree(!cluster_leads() || prepare_on_leader(run, job, results, state, error), error))
        return false;
    delivery_share(&run->folder);
    if (run->folder.finished)
        return true;
    cluster_share_text(&run->inputs.model.folder);
    for (Samples *set = run->inputs.sets; set < run->inputs.sets + SET_COUNT; set++) {
        cluster_share_array(set->tokens);
        cluster_share_array(set->starts);
    }
    bool ready =
        cluster_leads() || (inputs_read_config(&run->inputs, run->options, error) &&
                            job.prepare(job.context, run, results, state, error) && run_open_model(run, error));
    if (!cluster_agree(ready, error) ||
        !binding_open(&run->binding, run->options->device, run->options->threads, error) ||
        !folder_resume(&run->folder, run->binding.device->name, run->options->force, run->options->save_every, error))
        return false;
    return run_open_engine(run, error);
}

bool run_job(Options *options, Job job, GError **error) {
    g_auto(Run) run = run_new(options);
    g_auto(Results) results = results_new();
    if (!prepare(&run, job, &results, error))
        return false;
    if (!run.folder.finished) {
        if (!job.measure(job.context, &run, &results, error)) {
            if (error && *error && (*error)->code == EXIT_BAD_INPUT)
                folder_note_refusal(&run.folder, (*error)->message);
            return false;
        }
        g_autofree char *title = run_model_title(&run);
        delivery_describe(&results, options, run.started,
                          json_pack("{ss ss* ss ss ss so sO}", "model", title, "revision", run.inputs.model.commit,
                                    "weights", options->weights, "device", run.binding.device->name, "precision",
                                    type_name(run.precision), "floor_kl", json_figure(run.floor_kl), "memory_plans",
                                    run.memory_plans));
        if (run.floor_kl > 0)
            json_object_set_new(results.summary, "floor_length", json_integer(precision_probe_length(&run)));
    }
    return delivery_finish(&run.folder, &results, run.inputs.tokenizer, error);
}
