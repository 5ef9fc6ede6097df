#include <stdio.h>

#include "base/log.h"
#include "cache/arm_list.h"
#include "cluster/cluster.h"
#include "commands/commands.h"
#include "commands/dictionaries.h"
#include "commands/precision.h"
#include "pass/decoder.h"
#include "pass/sampler.h"
#include "text/corpus.h"

typedef struct {
    Run run;
    Tokenizer *tokenizer;
    const Arm *arm;
    GArray *tokens; // the prompt's, then those that are drawn
    int64_t prompt_length;
    GString *shown; // their text, as far as it is printed
} Generation;

static void generation_clear(Generation *generation) {
    run_clear(&generation->run);
    tokenizer_close(generation->tokenizer);
    g_clear_pointer(&generation->tokens, g_array_unref);
    g_string_free(generation->shown, TRUE);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Generation, generation_clear)

// The last token that is drawn is not fed.
static int64_t capacity_of(const Generation *generation) {
    return generation->prompt_length + generation->run.options->max_tokens - 1;
}

static bool read_arm(Generation *generation, GError **error) {
    Run *run = &generation->run;
    Arm *arm = arm_parse(run->options->arm, &run->inputs.config, error);
    if (!arm) {
        g_prefix_error(error, "--arm: ");
        return false;
    }
    run->arms = arm_list_new();
    g_ptr_array_add(run->arms, arm_reference(arm->config));
    g_ptr_array_add(run->arms, arm);
    generation->arm = arm;
    run->fits = arm_needs_scales(arm);
    g_autofree char *obstacle = arm_obstacle(arm);
    return !obstacle || fail_input(error, "--arm: %s is not available: %s", arm->name, obstacle);
}

static bool read_prompt(Generation *generation, GError **error) {
    const Options *options = generation->run.options;
    const ModelConfig *config = &generation->run.inputs.config;
    generation->tokens = options->tokens
                             ? corpus_read_ids(options->tokens, error)
                             : text_encode(generation->tokenizer, options->prompt, strlen(options->prompt), error);
    if (!generation->tokens)
        return false;
    // The template's end would close the text that is to go on.
    generation->prompt_length =
        (int64_t)generation->tokens->len - (options->tokens ? 0 : tokenizer_suffix_length(generation->tokenizer));
    if (generation->prompt_length < 1)
        return fail_input(error, "the prompt has no tokens");
    g_array_set_size(generation->tokens, generation->prompt_length + options->max_tokens);
    return options->allow_long || capacity_of(generation) <= config->rotary.longest ||
           fail_input(error,
                      "a prompt of %" G_GINT64_FORMAT " tokens and --max-tokens %d need %" G_GINT64_FORMAT
                      " positions, but the model was trained for %" G_GINT64_FORMAT "; pass fewer, or --allow-long",
                      generation->prompt_length, options->max_tokens, capacity_of(generation), config->rotary.longest);
}

// The memory plan and the probe of the precision read a window. A short prompt goes on with the fit text for them.
static bool cut_samples(Generation *generation, GError **error) {
    Run *run = &generation->run;
    int64_t fit_length = splits_fit_length(run->options, &run->inputs.config);
    g_autoptr(GPtrArray) texts = sources_read(run->options->fit_text ? run->options->fit_text : "builtin", error);
    g_autoptr(GArray) ids =
        texts ? sources_join_starts(texts, generation->tokenizer, MAX(fit_length, PROBE_TOKENS), error) : NULL;
    if (!ids)
        return false;
    if (run->fits)
        samples_add_windows(&run->inputs.sets[SET_FIT], (const int32_t *)ids->data, 1, MIN(ids->len, fit_length), -1);
    int64_t length = MAX(generation->prompt_length, MIN(PROBE_TOKENS, run->inputs.config.rotary.longest)) + 1;
    g_array_prepend_vals(ids, generation->tokens->data, generation->prompt_length);
    samples_add_windows(&run->inputs.sets[SET_SCORED], (const int32_t *)ids->data, 1, MIN(length, ids->len), -1);
    run->options->scored = 1;
    run->cached_tokens = capacity_of(generation);
    for (Samples *set = run->inputs.sets; set < run->inputs.sets + SET_COUNT; set++)
        if (!inputs_check_vocabulary(set->tokens, &run->inputs.config, error))
            return false;
    return true;
}

static bool prepare(Generation *generation, GError **error) {
    Run *run = &generation->run;
    Options *options = run->options;
    if (!inputs_fetch_config(&run->inputs, options, error) || !read_arm(generation, error))
        return false;
    if (options->fit_text && !run->fits)
        return fail_input(error, "--fit-text has no effect: %s has no scales to fit", generation->arm->name);
    if (!run->fits)
        options_note_unused(options, "fit-length", "the arm has no scales to fit");
    generation->tokenizer = inputs_open_tokenizer(options, error);
    g_auto(Results) unsaved = results_new();
    return generation->tokenizer && read_prompt(generation, error) && cut_samples(generation, error) &&
           inputs_fetch(&run->inputs.model, &options->model, HUB_WEIGHTS, error) && run_open_model(run, error) &&
           binding_open(&run->binding, options->device, options->threads, error) && run_open_engine(run, error) &&
           dictionaries_fit(run->arms, run, &unsaved, error);
}

// A token can end inside a character, and its text can depend on the token before. So the drawn ones are decoded
// together, after some of the prompt's, and a broken character waits for its end.
static void show(Generation *generation, int64_t length, bool is_last) {
    enum { PROMPT_TAIL = 8 };
    int64_t first = MAX(generation->prompt_length - PROMPT_TAIL, 0);
    g_autoptr(GString) text =
        tokenizer_decode(generation->tokenizer, &g_array_index(generation->tokens, int32_t, first), length - first);
    while (!is_last && g_str_has_suffix(text->str, "\uFFFD"))
        g_string_truncate(text, text->len - strlen("\uFFFD"));
    if (text->len <= generation->shown->len)
        return;
    if (length > generation->prompt_length)
        fputs(text->str + generation->shown->len, stdout);
    fflush(stdout);
    g_string_assign(generation->shown, text->str);
}

typedef struct {
    int64_t drawn; // with an end token
    double prompt_seconds, step_seconds;
} Tally;

static bool draw_tokens(Tally *tally, Generation *generation, Decoder *decoder, GError **error) {
    const double SHOW_SECONDS = 0.1;
    const Options *options = generation->run.options;
    const ModelConfig *config = generation->arm->config;
    g_autoptr(Sampler) sampler =
        sampler_new((Sampling){options->temperature, options->top_k, options->seed}, config->vocabulary);
    int32_t *tokens = (int32_t *)generation->tokens->data;
    int64_t length = generation->prompt_length;
    show(generation, length, false);
    double started = clock_seconds();
    if (!decoder_prefill(decoder, tokens, length, error))
        return false;
    double prefilled = clock_seconds(), shown_at = prefilled;
    while (true) {
        tokens[length] = sampler_draw(sampler, decoder_logits(decoder), 0, length);
        if (tokens[length] < 0)
            return fail_run(error, "the logits after %" G_GINT64_FORMAT " tokens are not finite in %s with %s", length,
                            type_name(generation->run.engine->type), generation->arm->name);
        tally->drawn++;
        if (config_ends_text(config, tokens[length]))
            break;
        if (++length == generation->tokens->len)
            break;
        if (clock_seconds() > shown_at + SHOW_SECONDS) {
            show(generation, length, false);
            shown_at = clock_seconds();
        }
        if (!decoder_step(decoder, tokens[length - 1], error))
            return false;
    }
    *tally = (Tally){tally->drawn, prefilled - started, clock_seconds() - prefilled};
    show(generation, length, true);
    putchar('\n');
    return true;
}

static void report(const Generation *generation, const Decoder *decoder, Tally tally) {
    const PackedCache *cache = decoder_cache(decoder);
    int64_t capacity = packed_cache_capacity(cache), bytes = packed_cache_bytes(cache);
    fflush(stdout);
    log_say("Prompt: %" G_GINT64_FORMAT " tokens in %.2f s, %.1f tokens/s.", generation->prompt_length,
            tally.prompt_seconds, (double)generation->prompt_length / tally.prompt_seconds);
    if (tally.drawn > 1)
        log_say("Decoding: %" G_GINT64_FORMAT " steps in %.2f s, %.1f tokens/s, in %s.", tally.drawn - 1,
                tally.step_seconds, (double)(tally.drawn - 1) / tally.step_seconds,
                type_name(generation->run.engine->type));
    log_say("Cache: %" G_GINT64_FORMAT " bytes for %" G_GINT64_FORMAT " tokens, %.3f bits a value; %" G_GINT64_FORMAT
            " bytes of tables, and %" G_GINT64_FORMAT " of recurrent state.",
            bytes, capacity, 8.0 * (double)bytes / (double)cache_values(generation->arm->config, capacity),
            arm_fixed_bytes(generation->arm), decoder_state_bytes(decoder));
}

bool command_generate(Options *options, GError **error) {
    if (cluster_size() > 1)
        return fail_input(error, "generate decodes one sequence on one rank, not on %d", cluster_size());
    if (!options->prompt && !options->tokens)
        return fail_input(error, "generate needs --prompt, or its ids in --tokens");
    if (options->temperature == 0) {
        options_note_unused(options, "top-k", "--temperature 0 draws nothing");
        options_note_unused(options, "seed", "--temperature 0 draws nothing");
    }
    g_auto(Generation) generation = {.run = run_new(options), .shown = g_string_new(NULL)};
    generation.run.decodes = true;
    if (!prepare(&generation, error))
        return false;
    g_autoptr(Decoder) decoder = decoder_new(generation.run.engine, generation.arm, capacity_of(&generation), error);
    Tally tally = {0};
    if (!decoder || !draw_tokens(&tally, &generation, decoder, error))
        return false;
    report(&generation, decoder, tally);
    return true;
}
