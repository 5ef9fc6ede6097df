#include "output/weight_results.h"

#include "output/arm_results.h"
#include "text/prompts.h"

char *weight_file_name(const WeightFormat *format) {
    return g_strconcat(format->name, ".gguf", NULL);
}

static json_t *describe_trial(const WeightTrial *trial) {
    json_t *types = json_object();
    for (WeightType type = 0; type < WEIGHT_TYPE_COUNT; type++)
        if (trial->size.matrices[type])
            json_object_set_new(types, weight_types[type].name, json_integer(trial->size.matrices[type]));
    json_t *entry = json_pack(
        "{ss sf sI so so so}", "arm", trial->format->name, "bits",
        8 * (double)trial->size.bytes / (double)trial->size.values, "bytes", (json_int_t)trial->size.bytes, "matrices",
        types, "cosine", json_figure(trial->alignment.cosine), "raw_cosine", json_figure(trial->alignment.raw_cosine));
    g_autofree char *file = weight_file_name(trial->format);
    if (trial->file_bytes)
        json_object_update_new(entry, json_pack("{ss sI}", "file", file, "file_bytes", (json_int_t)trial->file_bytes));
    return entry;
}

static void add_columns(Results *results, json_t *arms) {
    const char *const columns[][2] = {
        {"bits", "bits per value"}, {"bytes", "bytes"}, {"cosine", "cosine"}, {"raw_cosine", "cosine"}};
    for (size_t column = 0; column < G_N_ELEMENTS(columns); column++) {
        g_autofree char *path = g_strconcat("/arms/", columns[column][0], NULL);
        double *values = results_add_numbers(results, path, ELEMENT_F64, columns[column][1],
                                             DIMENSIONS({"arm", (int64_t)json_array_size(arms)}));
        for (size_t i = 0; i < json_array_size(arms); i++)
            values[i] = json_member_number(json_array_get(arms, i), columns[column][0]);
    }
}

void results_add_weight_trials(Results *results, const WeightTrial *trials, const Measurements *all, double max_kl,
                               int prompts, int max_tokens) {
    json_t *arms = json_array();
    int32_t *tokens = results_add_numbers(results, "/generations/tokens", ELEMENT_I32, "token id, or -1 after the end",
                                          DIMENSIONS({"arm", all->count}, {"prompt", prompts}, {"token", max_tokens}));
    size_t each = (size_t)prompts * max_tokens;
    for (int i = 0; i < all->count; i++) {
        json_t *entry = describe_trial(&trials[i]);
        json_set_measurement(entry, all, &all->arms[i]);
        json_array_append_new(arms, entry);
        memcpy(tokens + i * each, trials[i].continuations, each * sizeof *tokens);
    }
    json_object_update_new(
        results->summary,
        json_pack("{sI so s{ss sf}}", "parameters", (json_int_t)trials->size.parameters, "arms", arms, "recommendation",
                  "arm", trials[weight_trials_recommend(trials, all, max_kl)].format->name, "max_kl", max_kl));
    add_columns(results, arms);
    results_add_scores(results, "", all);
    results_add_differences(results, all);
}

// Alone, a SentencePiece continuation would lose its first space.
static json_t *continuation_text(const Tokenizer *tokenizer, const int32_t *tokens, int count) {
    g_autoptr(GArray) ids = tokenizer_encode(tokenizer, "a", 1, false, NULL);
    g_autoptr(GString) lead = tokenizer_decode(tokenizer, (const int32_t *)ids->data, ids->len);
    g_array_append_vals(ids, tokens, count);
    g_autoptr(GString) all = tokenizer_decode(tokenizer, (const int32_t *)ids->data, ids->len);
    for (const char *nul; (nul = memchr(all->str, 0, all->len));) { // most readers of JSON refuse it
        gssize at = nul - all->str;
        g_string_insert(g_string_erase(all, at, 1), at, "\uFFFD");
    }
    return json_string(all->str + (g_str_has_prefix(all->str, lead->str) ? lead->len : 0));
}

static void count_for(json_t *arm, const char *key, bool counts) {
    json_object_set_new(arm, key, json_integer(json_member_count(arm, key) + counts));
}

// `check` is NULL for an ordinary prompt.
static json_t *describe_output(json_t *arm, const int32_t *tokens, const int32_t *reference, int max_tokens,
                               const EnglishCheck *check, const Tokenizer *tokenizer) {
    int length = 0, shared = 0;
    while (length < max_tokens && tokens[length] >= 0)
        length++;
    while (shared < length && tokens[shared] == reference[shared])
        shared++;
    bool same = memcmp(tokens, reference, max_tokens * sizeof *tokens) == 0;
    json_t *output = json_pack("{so si si sb}", "text", continuation_text(tokenizer, tokens, length), "tokens", length,
                               "shared_tokens", shared, "same", same);
    if (!check)
        count_for(arm, "same_generations", same);
    if (check && check->answers) {
        bool passed = english_check_passes(check, json_member_text(output, "text", ""));
        json_object_set_new(output, "passed", json_boolean(passed));
        count_for(arm, "checks_passed", passed);
    }
    return output;
}

void results_add_generations(Results *results, const WeightTrial *trials, GStrv prompts, int max_tokens,
                             const Tokenizer *tokenizer) {
    json_t *generations = json_array(), *checks = json_array(), *arm;
    for (size_t prompt = 0, first_check = g_strv_length(prompts) - CHECK_COUNT, i; prompts[prompt]; prompt++) {
        const EnglishCheck *check = prompt < first_check ? NULL : &english_checks[prompt - first_check];
        json_t *outputs = json_object();
        json_array_foreach(json_object_get(results->summary, "arms"), i, arm)
            json_object_set_new(outputs, trials[i].format->name,
                                describe_output(arm, trials[i].continuations + prompt * max_tokens,
                                                trials->continuations + prompt * max_tokens, max_tokens, check,
                                                tokenizer));
        json_array_append_new(check ? checks : generations,
                              json_pack("{ss* ss ss* so}", "skill", check ? check->skill : NULL, "prompt",
                                        prompts[prompt], "answers", check ? check->answers : NULL, "outputs", outputs));
    }
    json_object_update_new(results->summary, json_pack("{so so}", "generations", generations, "checks", checks));
}
