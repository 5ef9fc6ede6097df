#include "text/prompts.h"

#include "text/corpus.h"
#include "text/sources.h"

static const char *const builtin_prompts[] = {
    "Tell me about yourself.",
    "Which people built you?",
    "What should I call you?",
    "The longest river in Africa is",
    "Ice begins to melt when the temperature reaches",
    "The closest star to the Earth is",
    "Marie Curie is remembered for",
    "A journey of a thousand miles begins with",
    "After ten years of measurements, the team reported that",
    "The hardest part of learning a language is",
    "Long ago, in a village by the sea,",
    "Fifty years from now, most cities will",
    "If the train is late again, we will",
    "He opened the fridge because he wanted to find",
    "A river differs from a lake in that",
};

const EnglishCheck english_checks[CHECK_COUNT] = {
    {"completion", "The capital city of Italy is", "Rome"},
    {"grammar", "They have been living in this house for three", "years|months|weeks|days|decades|generations"},
    {"reasoning", "If one box holds 10 eggs, then the number of eggs in 3 boxes is", "30|thirty"},
    {"vocabulary", "The opposite of early is", "late"},
    {"context", "Pilots fly planes, and captains steer", "ships?|boats?|vessels?"},
    {"fluency", "Over the past century, medicine has improved so much that", NULL},
};

bool english_check_passes(const EnglishCheck *check, const char *continuation) {
    g_autofree char *pattern = g_strdup_printf("^\\s*[^.!?\\n]*\\b(%s)\\b", check->answers);
    return g_regex_match_simple(pattern, continuation, G_REGEX_CASELESS, 0);
}

static bool add_lines(GStrvBuilder *prompts, const char *path, GError **error) {
    g_autoptr(GPtrArray) records = corpus_read_records(path, error);
    for (guint i = 0; records && i < records->len; i++)
        g_strv_builder_add(prompts, records->pdata[i]);
    return records && (records->len || fail_input(error, "%s has no prompts; write one a line", path));
}

GStrv prompts_read(const char *path, GError **error) {
    g_autoptr(GStrvBuilder) prompts = g_strv_builder_new();
    if (path && !add_lines(prompts, path, error))
        return NULL;
    for (size_t i = 0; !path && i < G_N_ELEMENTS(builtin_prompts); i++)
        g_strv_builder_add(prompts, builtin_prompts[i]);
    for (int i = 0; i < CHECK_COUNT; i++)
        g_strv_builder_add(prompts, english_checks[i].prompt);
    return g_strv_builder_end(prompts);
}

bool prompts_encode(Samples *samples, GStrv prompts, const Tokenizer *tokenizer, GError **error) {
    for (char **prompt = prompts; *prompt; prompt++) {
        g_autoptr(GArray) ids = text_encode(tokenizer, *prompt, strlen(*prompt), error);
        if (!ids)
            return false;
        int64_t length = (int64_t)ids->len - tokenizer_suffix_length(tokenizer);
        if (length == 0)
            return fail_input(error, "the prompt \"%s\" has no tokens", *prompt);
        samples_add_windows(samples, (const int32_t *)ids->data, 1, length, -1);
    }
    return true;
}
