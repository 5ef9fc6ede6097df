// Two phases: the reference's last hidden states, a task a span; then all that concerns a format, a task each.
#include <stdalign.h>
#include <sys/stat.h>

#include "base/file.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "commands/commands.h"
#include "commands/not_finite.h"
#include "commands/weight_inputs.h"
#include "journal/stop.h"
#include "output/gguf_model.h"
#include "output/weight_results.h"

typedef struct {
    Run *run;
    GPtrArray *formats;
    WeightInputs inputs;
    WeightTrial *trials; // [format]
    size_t memory;       // that the run's engine was given
    int64_t chunk_rows;
    float *reference; // [span][scored][width]
} Comparison;

// A task's result. TokenScore [span][scored] follow it, and then the continuations.
typedef struct {
    int spans_done;
    Alignment alignment;
    TokenScore scores[];
} Findings;

static void comparison_clear(Comparison *comparison) {
    g_clear_pointer(&comparison->formats, g_ptr_array_unref);
    weight_inputs_clear(&comparison->inputs);
    g_free(comparison->trials);
    g_free(comparison->reference);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Comparison, comparison_clear)

static int span_count(const Run *run) {
    return (int)samples_count(&run->inputs.sets[SET_SCORED]);
}

static Window span_window(const Run *run, int span) {
    return window_of(&run->inputs.sets[SET_SCORED], span, run->options->scored);
}

static int32_t *continuations_in(Findings *findings, const Run *run) {
    return (int32_t *)(findings->scores + (size_t)span_count(run) * run->options->scored);
}

static bool prepare(void *context, Run *run, Results *results, GString *state, GError **error) {
    Comparison *comparison = context;
    comparison->run = run;
    comparison->formats = weight_formats_parse(run->options->formats, error);
    if (!comparison->formats)
        return false;
    run->arms = arm_list_new();
    run->decodes = true;
    g_ptr_array_add(run->arms, arm_reference(&run->inputs.config));
    return !cluster_leads() || weight_inputs_read(&comparison->inputs, run, results, state, error);
}

// For the running task, which saves between layers.
static bool forward_span(Outcome *outcome, Arena *arena, Engine *engine, const Run *run, int span, GError **error) {
    Arms exact = arms_in(run->arms);
    exact.keys = &(JournalKey){journal_key(tasks_key(), "span", span)};
    return forward_window(outcome, arena, engine, span_window(run, span), exact, error);
}

static bool find_reference(void *result, int span, void *context, GError **error) {
    const Run *run = context;
    Device *device = run->binding.device;
    g_auto(Arena) arena = arena_new(device);
    Outcome outcome;
    if (!forward_span(&outcome, &arena, run->engine, run, span, error))
        return false;
    device->ops.download(device, result, outcome.normed.data, matrix_bytes(outcome.normed));
    for (int64_t i = 0; i < outcome.normed.rows * outcome.normed.cols; i++)
        if (!isfinite(((const float *)result)[i]))
            return not_finite_in_window(run, span_window(run, span), run->arms->pdata[0], error);
    return true;
}

// `reference` needs only its head, and is `engine` if that is F32's.
static bool score_span(Findings *findings, const Comparison *comparison, Engine *reference, Engine *engine, int span,
                       GError **error) {
    const Run *run = comparison->run;
    Window window = span_window(run, span);
    int count = engine == reference ? 1 : 2;
    g_auto(Arena) arena = arena_new(engine->device);
    Matrix known = matrix_dense(comparison->reference, TYPE_F32, window.scored, run->inputs.config.width);
    known.data = arena_upload(&arena, matrix_at(known, span * window.scored, 0), matrix_bytes(known));
    Outcome outcomes[2] = {{.engine = reference, .normed = known}};
    return arena_check(&arena, "the scored positions", error) &&
           (count == 1 || forward_span(&outcomes[1], &arena, engine, run, span, error)) &&
           score_alignment(findings->scores + span * window.scored, &findings->alignment, outcomes, count, window,
                           error);
}

static bool continue_prompts(int32_t *tokens, const Comparison *comparison, Engine *engine, GError **error) {
    const Options *options = comparison->run->options;
    int count = (int)samples_count(&comparison->inputs.prompts);
    g_autofree Continuation *wanted = g_new(Continuation, count);
    for (int prompt = 0; prompt < count; prompt++)
        wanted[prompt] = weight_inputs_continuation(&comparison->inputs, options, prompt);
    return continuations_draw(tokens, options->max_tokens, engine, comparison->run->arms->pdata[0], wanted, count,
                              error);
}

// The reference's head takes room beside the format's weights, and so do its bytes if the device is the host.
static Engine *open_engine(const Comparison *comparison, const RoundedModel *rounded) {
    Device *device = comparison->run->binding.device;
    size_t head_bytes = rounded->model.head.rows * rounded->model.head.cols * sizeof(float), taken = 0;
    if (rounded->format != weight_formats)
        taken = head_bytes + (device->is_gpu ? 0 : 2 * head_bytes + rounded->size.bytes);
    Engine *engine =
        engine_open(device, &rounded->model, TYPE_F32, comparison->memory - MIN(taken, comparison->memory), false);
    engine->chunk_rows = comparison->chunk_rows;
    return engine;
}

static bool measure_format(Findings *findings, const Comparison *comparison, const RoundedModel *rounded,
                           GError **error) {
    const Run *run = comparison->run;
    int spans = span_count(run);
    g_autoptr(Engine) engine = open_engine(comparison, rounded);
    g_autoptr(Engine) reference =
        rounded->format == weight_formats ? NULL : engine_open(engine->device, run->model, TYPE_F32, 0, false);
    JournalKey key = journal_key(tasks_key(), "scores", 0);
    size_t bytes = (char *)continuations_in(findings, run) - (char *)findings;
    journal_read(key, findings, bytes);
    while (findings->spans_done < spans) {
        if (!score_span(findings, comparison, reference ? reference : engine, engine, findings->spans_done++, error) ||
            !journal_put(key, findings, bytes, error))
            return false;
        journal_drop_drafts();
        if (!stop_check(error))
            return false;
        tasks_report(0.5 * findings->spans_done / spans);
    }
    findings->alignment = (Alignment){findings->alignment.cosine / spans, findings->alignment.raw_cosine / spans};
    if (!scores_are_finite(findings->scores, (int64_t)spans * run->options->scored))
        return fail_input(error,
                          "the logits are not finite with weights in %s; the checkpoint holds a value that is not "
                          "finite or too large for it",
                          rounded->format->name);
    g_clear_pointer(&reference, engine_close);
    return continue_prompts(continuations_in(findings, run), comparison, engine, error);
}

static char *staged_path(const Comparison *comparison, int format) {
    g_autofree char *name = weight_file_name(comparison->trials[format].format);
    return folder_partial_path(&comparison->run->folder, name);
}

// Its one other effect, the staged file, is on the disk before its result is. Without `result` it only writes that.
static bool try_format(void *result, int format, void *context, GError **error) {
    const Comparison *comparison = context;
    const WeightTrial *trial = &comparison->trials[format];
    g_autoptr(RoundedModel) rounded = rounded_model_new(comparison->run->model, trial->format);
    g_autofree char *path = staged_path(comparison, format);
    rounded_model_encode(rounded);
    return (!result || measure_format(result, comparison, rounded, error)) &&
           (!trial->file_bytes || gguf_model_write(path, rounded, comparison->inputs.gguf_keys, error));
}

static void plan_trials(Comparison *comparison) {
    json_t *keys = comparison->inputs.gguf_keys;
    comparison->trials = g_new(WeightTrial, comparison->formats->len);
    for (guint i = 0; i < comparison->formats->len; i++) {
        g_autoptr(RoundedModel) rounded = rounded_model_new(comparison->run->model, comparison->formats->pdata[i]);
        comparison->trials[i] = (WeightTrial){
            .format = rounded->format,
            .size = rounded->size,
            .file_bytes = keys && rounded->format->gguf_file_type >= 0 ? gguf_model_size(rounded, keys) : 0};
    }
}

static int64_t unwritten_bytes(const Comparison *comparison, int format) {
    g_autofree char *path = staged_path(comparison, format);
    struct stat status;
    return comparison->trials[format].file_bytes - (stat(path, &status) == 0 ? status.st_size : 0);
}

static bool check_room(const Comparison *comparison, GError **error) {
    const char *folder = comparison->run->folder.path;
    int64_t needed = 0;
    for (int format = 0; format < (int)comparison->formats->len; format++)
        needed += unwritten_bytes(comparison, format);
    double room = file_system_room(folder);
    if ((double)needed <= room)
        return true;
    g_autofree char *wanted = g_format_size_full(needed, G_FORMAT_SIZE_IEC_UNITS),
                    *found = g_format_size_full((guint64)room, G_FORMAT_SIZE_IEC_UNITS);
    return fail_input(error,
                      "the GGUF files need %s, and %s has room for %s; choose another --out, fewer --formats, or "
                      "--skip-gguf",
                      wanted, folder, found);
}

// A resumed job has its finished tasks' results, but someone may have removed their files.
static bool restore_files(Comparison *comparison, GError **error) {
    for (int format = 0; format < (int)comparison->formats->len; format++)
        if (unwritten_bytes(comparison, format) && !try_format(NULL, format, comparison, error))
            return false;
    return true;
}

static void add_results(Results *results, const Comparison *comparison, char *findings, size_t stride) {
    const Run *run = comparison->run;
    const Options *options = run->options;
    const ModelConfig *config = &run->inputs.config;
    g_autoptr(GPtrArray) arms = arm_list_new();
    for (guint i = 0; i < comparison->formats->len; i++)
        g_ptr_array_add(arms, arm_uniform(comparison->trials[i].format->name, config, (Format){.kind = FORMAT_EXACT},
                                          (Format){.kind = FORMAT_EXACT}));
    g_auto(Measurements) all = measurements_new(arms, &run->inputs.sets[SET_SCORED], options->scored);
    all.texts = run->texts;
    g_autofree TaskCost *costs = g_new0(TaskCost, all.spans);
    for (int i = 0; i < all.count; i++) {
        Findings *found = (Findings *)(findings + i * stride);
        measurement_fill(&all.arms[i], &all, found->scores, costs, TYPE_F32);
        comparison->trials[i].alignment = found->alignment;
        comparison->trials[i].continuations = continuations_in(found, run);
    }
    json_object_update_new(results->summary,
                           json_pack("{so so s{si sf si si}}", "step", json_figure(config->step), "tokens_seen",
                                     json_figure(config->tokens_seen), "sampling", "max_tokens", options->max_tokens,
                                     "temperature", options->temperature, "top_k", options->top_k, "seed",
                                     options->seed));
    const WeightInputs *inputs = &comparison->inputs;
    results_add_weight_trials(results, comparison->trials, &all, options->max_kl, (int)samples_count(&inputs->prompts),
                              options->max_tokens);
    if (cluster_leads())
        results_add_generations(results, comparison->trials, inputs->prompt_texts, options->max_tokens,
                                inputs->tokenizer);
}

static bool compare(void *context, Run *run, Results *results, GError **error) {
    Comparison *comparison = context;
    weight_inputs_share(&comparison->inputs);
    plan_trials(comparison);
    if (!cluster_agree(!cluster_leads() || check_room(comparison, error), error))
        return false;
    size_t hidden_bytes = forward_outcome_bytes(run->engine, span_window(run, 0));
    comparison->reference = tasks_run(&(Phase){"reference", span_count(run), hidden_bytes, find_reference, run}, error);
    if (!comparison->reference)
        return false;
    comparison->memory = run->engine->memory;
    comparison->chunk_rows = run->engine->chunk_rows;
    g_clear_pointer(&run->engine, engine_close);
    size_t stride =
        round_up(sizeof(Findings) + (size_t)span_count(run) * run->options->scored * sizeof(TokenScore) +
                     samples_count(&comparison->inputs.prompts) * run->options->max_tokens * sizeof(int32_t),
                 alignof(Findings));
    g_autofree char *findings =
        tasks_run(&(Phase){"formats", (int)comparison->formats->len, stride, try_format, comparison}, error);
    if (!findings || !cluster_agree(!cluster_leads() || restore_files(comparison, error), error))
        return false;
    add_results(results, comparison, findings, stride);
    return true;
}

bool command_weights(Options *options, GError **error) {
    g_auto(Comparison) comparison = {.inputs.prompts = samples_new()};
    return run_job(options, (Job){.prepare = prepare, .measure = compare, .context = &comparison}, error);
}
