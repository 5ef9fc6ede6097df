#include "commands/inputs.h"

#include <string.h>

#include "base/log.h"
#include "commands/diagnosis.h"
#include "model/luna.h"

Inputs inputs_new(void) {
    Inputs inputs = {0};
    for (Set set = 0; set < SET_COUNT; set++)
        inputs.sets[set] = samples_new();
    return inputs;
}

void inputs_clear(Inputs *inputs) {
    hub_model_clear(&inputs->model);
    g_clear_pointer(&inputs->tokenizer, tokenizer_close);
    g_free(inputs->text);
    for (Set set = 0; set < SET_COUNT; set++)
        samples_clear(&inputs->sets[set]);
}

bool inputs_fetch(HubModel *files, char **name, HubParts parts, GError **error) {
    hub_model_clear(files);
    g_autofree char *given = *name;
    *name = hub_full_name(given);
    if (!hub_fetch_model(files, *name, parts, error))
        return false;
    if (files->commit) {
        g_autofree char *old = *name;
        *name = g_strdup_printf("%.*s@%s", (int)strcspn(old, "@"), old, files->commit);
    }
    return true;
}

char *inputs_model_title(const Inputs *inputs, const Options *options) {
    return inputs->model.commit ? g_strndup(options->model, strcspn(options->model, "@")) : g_strdup(options->model);
}

Tokenizer *inputs_open_tokenizer(Options *options, GError **error) {
    g_autofree char *model = hub_full_name(options->model), *unpinned = g_strndup(model, strcspn(model, "@"));
    if (!options->tokenizer && (hub_is_lone_checkpoint(model) || hub_is_lone_checkpoint(unpinned)))
        options->tokenizer = g_strdup(LUNA_TOKENIZER);
    if (options->tokenizer && g_file_test(options->tokenizer, G_FILE_TEST_IS_REGULAR))
        return tokenizer_open(options->tokenizer, error);
    g_auto(HubModel) files = {0};
    bool may_export = options->command == FETCH || (options->command == WEIGHTS && !options->skip_gguf);
    if (!inputs_fetch(&files, options->tokenizer ? &options->tokenizer : &options->model,
                      HUB_TOKENIZER | HUB_SETTINGS | (may_export ? HUB_CHAT : 0), error))
        return NULL;
    g_autofree char *path = g_build_filename(files.folder, hub_pick_file(files.folder, hub_tokenizer_files), NULL);
    Tokenizer *tokenizer = tokenizer_open(path, error);
    if (!tokenizer)
        diagnose_model(files.folder, HUB_TOKENIZER, error);
    return tokenizer;
}

static bool draws_text(const Options *options) {
    return options->command == GENERATE || options->command == WEIGHTS || options->command == FETCH;
}

bool inputs_fetch_config(Inputs *inputs, Options *options, GError **error) {
    return inputs_fetch(&inputs->model, &options->model, HUB_CONFIG | (draws_text(options) ? HUB_ENDS : 0), error) &&
           inputs_read_config(inputs, options, error);
}

bool inputs_read_config(Inputs *inputs, const Options *options, GError **error) {
    g_autofree char *path = config_path(inputs->model.folder);
    if (!config_read(&inputs->config, path, options->rope_scaling, error))
        return diagnose_model(inputs->model.folder, HUB_CONFIG, error);
    if (draws_text(options) && !config_add_end_tokens(&inputs->config, inputs->model.folder, error))
        return false;
    inputs->config.storage = weight_storage_named(options->weights);
    const Family *family = inputs->config.family;
    return !family->has_encoder || options->command == EXTRACT || options->command == FETCH ||
           fail_input(error, "%s is an encoder-decoder (%s), which only extract runs; %s needs a decoder-only model",
                      options->model, family->model_type, command_table[options->command].name);
}

bool inputs_check_vocabulary(const GArray *tokens, const ModelConfig *config, GError **error) {
    return config_check_tokens(config, (const int32_t *)tokens->data, tokens->len, error);
}

static bool check_fits_model(const Samples *samples, int64_t unfed, const ModelConfig *config, const Options *options,
                             GError **error) {
    if (!inputs_check_vocabulary(samples->tokens, config, error))
        return false;
    Batch all = samples_batch(samples, 0, samples_count(samples));
    for (int64_t sample = 0; sample < all.count && !options->allow_long; sample++)
        if (batch_length(all, sample) - unfed > config->rotary.longest)
            return fail_input(error,
                              "the job needs %" G_GINT64_FORMAT
                              " positions, but the model was trained for %" G_GINT64_FORMAT
                              "; lower %s, or pass %s--allow-long",
                              batch_length(all, sample) - unfed, config->rotary.longest,
                              options->command == EXTRACT   ? "--length"
                              : options->command == WEIGHTS ? "--context"
                                                            : "--context or --length",
                              config->family->has_encoder ? "" : "--rope-scaling or ");
    return true;
}

bool inputs_open_needed_tokenizer(Tokenizer **tokenizer, Options *options, GError **error) {
    bool optional = options->tokens && !options->fit_text && !options->tokenizer && options->command != WEIGHTS;
    g_autoptr(GError) cause = NULL;
    *tokenizer = inputs_open_tokenizer(options, &cause);
    if (*tokenizer)
        return true;
    if (optional && cause->code == EXIT_BAD_INPUT) {
        log_say("There is no tokenizer: %s", cause->message);
        return true;
    }
    g_propagate_error(error, g_steal_pointer(&cause));
    return false;
}

bool inputs_read(Inputs *inputs, Options *options, GError **error) {
    g_autoptr(GPtrArray) texts =
        options->tokens ? sources_read_ids(options->tokens, error) : sources_read(options->text, error);
    g_autoptr(GPtrArray) fit = texts ? sources_read(options->fit_text, error) : NULL;
    bool ready = fit && inputs_fetch_config(inputs, options, error) &&
                 inputs_open_needed_tokenizer(&inputs->tokenizer, options, error) &&
                 splits_cut(inputs->sets, texts, fit, inputs->tokenizer, &inputs->config, options, error);
    if (ready && options->command == EXTRACT) {
        const GArray *ids = inputs->sets[SET_SCORED].tokens;
        if (inputs->tokenizer)
            inputs->text =
                g_string_free(tokenizer_decode(inputs->tokenizer, (const int32_t *)ids->data, ids->len), FALSE);
        return check_fits_model(&inputs->sets[SET_SCORED], 0, &inputs->config, options, error);
    }
    // A window's last token is only predicted.
    for (Set set = 0; ready && set < SET_COUNT; set++)
        ready = check_fits_model(&inputs->sets[set], set != SET_FIT || !options->rows, &inputs->config, options, error);
    return ready;
}
