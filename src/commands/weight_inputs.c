#include "commands/weight_inputs.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "output/gguf_model.h"
#include "text/prompts.h"

enum { CHECK_TOKENS = 50, CHECK_TOP_K = 10 };

static const double CHECK_TEMPERATURE = 0.3;

Continuation weight_inputs_continuation(const WeightInputs *inputs, const Options *options, int64_t prompt) {
    Batch one = samples_batch(&inputs->prompts, prompt, 1);
    Continuation wanted = {batch_sample(one, 0), batch_length(one, 0), (int)prompt, options->max_tokens,
                           (Sampling){options->temperature, options->top_k, options->seed}};
    if (prompt >= samples_count(&inputs->prompts) - CHECK_COUNT) {
        wanted.max_tokens = MIN(wanted.max_tokens, CHECK_TOKENS);
        wanted.sampling = (Sampling){CHECK_TEMPERATURE, CHECK_TOP_K, options->seed};
    }
    return wanted;
}

static bool check_prompts(const WeightInputs *inputs, const Run *run, GError **error) {
    const ModelConfig *config = &run->inputs.config;
    for (int64_t prompt = 0; prompt < samples_count(&inputs->prompts) && !run->options->allow_long; prompt++) {
        Continuation wanted = weight_inputs_continuation(inputs, run->options, prompt);
        if (continuation_positions(&wanted) > config->rotary.longest)
            return fail_input(error,
                              "prompt %d and its continuation need %" G_GINT64_FORMAT
                              " positions, but the model was trained for %" G_GINT64_FORMAT
                              "; shorten it, lower --max-tokens, or pass --allow-long",
                              (int)prompt + 1, continuation_positions(&wanted), config->rotary.longest);
    }
    return inputs_check_vocabulary(inputs->prompts.tokens, config, error);
}

// A model that llama.cpp cannot run is still compared.
static void prepare_gguf(WeightInputs *inputs, const Run *run, Results *results) {
    g_autofree char *title = run_model_title(run), *absolute = g_canonicalize_filename(title, NULL),
                    *name = g_path_get_basename(absolute);
    g_autofree char *valid = g_utf8_make_valid(name, -1);
    g_autoptr(GError) cause = NULL;
    inputs->gguf_keys = gguf_model_keys(&run->inputs.config, inputs->tokenizer, valid, &cause);
    if (!cause)
        return;
    log_say("There will be no GGUF files: %s.", cause->message);
    json_object_set_new(results->summary, "no_gguf", json_string(cause->message));
}

bool weight_inputs_read(WeightInputs *inputs, const Run *run, Results *results, GString *state, GError **error) {
    inputs->prompt_texts = prompts_read(run->options->prompts, error);
    inputs->tokenizer = inputs->prompt_texts ? inputs_open_tokenizer(run->options, error) : NULL;
    if (!inputs->tokenizer || !prompts_encode(&inputs->prompts, inputs->prompt_texts, inputs->tokenizer, error) ||
        !check_prompts(inputs, run, error))
        return false;
    if (!run->options->skip_gguf)
        prepare_gguf(inputs, run, results);
    g_autofree char *texts = g_strjoinv("\n", inputs->prompt_texts), *keys = json_dumps(inputs->gguf_keys, 0);
    g_string_append_printf(state, "%s\n%s", texts, keys ? keys : "");
    for (int i = 0; i < run->inputs.config.end_count; i++)
        g_string_append_printf(state, " %d", run->inputs.config.end_tokens[i]);
    return true;
}

void weight_inputs_share(WeightInputs *inputs) {
    cluster_share_array(inputs->prompts.tokens);
    cluster_share_array(inputs->prompts.starts);
    g_autofree char *keys = cluster_size() > 1 ? json_dumps(inputs->gguf_keys, JSON_COMPACT) : NULL;
    cluster_share_text(&keys);
    if (keys && !cluster_leads())
        inputs->gguf_keys = json_loads(keys, 0, NULL);
}

void weight_inputs_clear(WeightInputs *inputs) {
    samples_clear(&inputs->prompts);
    json_decref(inputs->gguf_keys);
    tokenizer_close(inputs->tokenizer);
    g_strfreev(inputs->prompt_texts);
}
