#include "output/gguf_tokenizer.h"

#include "text/tokenizer_settings.h"
#include "text/vocabulary.h"

enum { TOKEN_NORMAL = 1, TOKEN_UNKNOWN, TOKEN_CONTROL, TOKEN_USER_DEFINED, TOKEN_UNUSED, TOKEN_BYTE };

#define ENDINGS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS(digits) ENDINGS LEAD "\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

// `steps` is as describe_step gives them.
static const struct {
    const char *name, *steps;
    bool ignores_merges; // for a word that is a token
} word_rules[] = {
    {"gpt-2", "words;bytes;", false},
    {"smollm", "digits;words;bytes;", false},
    {"llama-bpe", WORDS("\\p{N}{1,3}") ";bytes;", true},
    {"dbrx", WORDS("\\p{N}{1,3}") ";bytes;", false},
    {"qwen2", WORDS("\\p{N}") ";bytes;", false},
    {"tekken",
     LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES ";bytes;", true},
};

// The ways to mark spaces as SentencePiece does.
static const char *const marking_rules[] = {"mark;", "Prepend;mark;", NULL};

static bool has(json_t *step, const char *key) {
    return json_is_true(json_object_get(step, key));
}

static bool says(json_t *step, const char *key, const char *text) {
    return g_str_equal(json_member_text(step, key, ""), text);
}

// llama.cpp leaves out NFC, which changes no text that is composed already.
static bool describe_step(void *text, json_t *step, const char *type, [[maybe_unused]] GError **error) {
    json_t *pattern = json_object_get(step, "pattern");
    const char *description = type;
    if (g_str_equal(type, "NFC"))
        return true;
    if (g_str_equal(type, "ByteLevel") && !has(step, "add_prefix_space"))
        description = json_is_false(json_object_get(step, "use_regex")) ? "bytes" : "words;bytes";
    else if (g_str_equal(type, "Digits") && has(step, "individual_digits"))
        description = "digits";
    else if (g_str_equal(type, "Split") && says(step, "behavior", has(step, "invert") ? "Removed" : "Isolated"))
        description = json_member_text(pattern, "Regex", type);
    else if ((says(step, "replacement", "▁") && json_is_false(json_object_get(step, "split"))) ||
             (says(step, "content", "▁") && says(pattern, "String", " ")))
        description = "mark";
    g_string_append_printf(text, "%s;", description);
    return true;
}

// Gives llama.cpp's name for the rule: "default" for a SentencePiece model's.
static const char *find_word_rule(json_t *root, GError **error) {
    json_t *model = json_object_get(root, "model");
    g_autoptr(GString) steps = g_string_new(NULL);
    steps_read(root, "normalizer", "normalizers", describe_step, steps, NULL);
    steps_read(root, "pre_tokenizer", "pretokenizers", describe_step, steps, NULL);
    bool ignores_merges = has(model, "ignore_merges");
    if (!ignores_merges && has(model, "byte_fallback") && g_strv_contains(marking_rules, steps->str))
        return "default";
    for (size_t i = 0; i < G_N_ELEMENTS(word_rules); i++)
        if (g_str_equal(steps->str, word_rules[i].steps) && ignores_merges == word_rules[i].ignores_merges)
            return word_rules[i].name;
    error_set(error, EXIT_BAD_INPUT, "kvcal knows no tokenizer of llama.cpp that cuts words as this one does");
    return NULL;
}

static bool is_byte_token(const char *text) {
    return strlen(text) == 6 && g_str_has_prefix(text, "<0x") && g_ascii_isxdigit(text[3]) &&
           g_ascii_isxdigit(text[4]) && text[5] == '>';
}

static int token_type(const Tokenizer *tokenizer, int32_t id, const char *text, bool marks_spaces) {
    json_t *added = tokenizer_added_token(tokenizer, id);
    if (marks_spaces && says(json_object_get(tokenizer_content(tokenizer)->root, "model"), "unk_token", text))
        return TOKEN_UNKNOWN;
    if (added)
        return has(added, "special") ? TOKEN_CONTROL : TOKEN_USER_DEFINED;
    return marks_spaces && is_byte_token(text) ? TOKEN_BYTE : TOKEN_NORMAL;
}

// Every row of the embedding needs a text of its own. Gives each text's id.
static json_t *add_tokens(json_t *keys, const Tokenizer *tokenizer, int vocabulary, bool marks_spaces) {
    json_t *texts = json_array(), *types = json_array(), *ids = json_object();
    for (int32_t id = 0; id < vocabulary; id++) {
        Span span = tokenizer_token(tokenizer, id);
        g_autofree char *text = g_strndup(span.size ? span.data : "", span.size);
        bool is_unused = !*text || json_object_get(ids, text);
        json_array_append_new(texts, is_unused ? json_sprintf("[PAD%d]", id) : json_string(text));
        json_array_append_new(types,
                              json_integer(is_unused ? TOKEN_UNUSED : token_type(tokenizer, id, text, marks_spaces)));
        json_object_set_new(ids, json_string_value(json_array_get(texts, id)), json_integer(id));
    }
    json_object_set_new(keys, "tokenizer.ggml.tokens", texts);
    json_object_set_new(keys, "tokenizer.ggml.token_type", types);
    return ids;
}

static char *joined(MergeRule rule, const char *between) {
    return g_strdup_printf("%.*s%s%.*s", (int)rule.left.size, rule.left.data, between, (int)rule.right.size,
                           rule.right.data);
}

static json_t *merge_texts(const GArray *merges) {
    json_t *texts = json_array();
    for (guint i = 0; i < merges->len; i++) {
        g_autofree char *text = joined(g_array_index(merges, MergeRule, i), " ");
        json_array_append_new(texts, json_string(text));
    }
    return texts;
}

// llama.cpp joins the pair whose token scores highest, so a score is the negated rank of the token's first merge.
static json_t *merge_scores(const GArray *merges, json_t *ids, int vocabulary) {
    json_t *scores = json_array();
    for (int id = 0; id < vocabulary; id++)
        json_array_append_new(scores, json_real(-1e9));
    for (guint i = 0; i < merges->len; i++) {
        MergeRule rule = g_array_index(merges, MergeRule, i);
        g_autofree char *text = joined(rule, "");
        json_t *id = json_object_get(ids, text), *score = id ? json_array_get(scores, json_integer_value(id)) : NULL;
        json_real_set(score, fmax(json_real_value(score), -(double)rule.rank));
    }
    return scores;
}

static bool prepends_space(const Tokenizer *tokenizer) {
    g_autoptr(GArray) ids = tokenizer_encode(tokenizer, "a", 1, false, NULL);
    return ids && ids->len && span_starts_with(tokenizer_token(tokenizer, g_array_index(ids, int32_t, 0)), SPAN("▁"));
}

// NO_TOKEN if the settings name none, or none of the vocabulary.
static int32_t named_token(json_t *settings, const char *key, json_t *ids) {
    json_t *id = json_object_get(ids, tokenizer_settings_token(settings, key, ""));
    return id ? (int32_t)json_integer_value(id) : NO_TOKEN;
}

static int32_t first_known(int32_t token, int32_t otherwise) {
    return token == NO_TOKEN ? otherwise : token;
}

// Without a first and a last token, llama.cpp would take ids of its own, which are ordinary tokens here.
static bool add_ends(json_t *keys, const Tokenizer *tokenizer, const ModelConfig *config, json_t *settings, json_t *ids,
                     GError **error) {
    g_autoptr(GArray) around = tokenizer_encode(tokenizer, "", 0, true, NULL);
    int after = tokenizer_suffix_length(tokenizer), before = (int)around->len - after;
    if (before > 1 || after > 1)
        return fail_input(error, "llama.cpp puts at most one token before a text and one after it");
    int32_t first = first_known(tokenizer_bos(tokenizer), named_token(settings, "bos_token", ids));
    int32_t last = after ? g_array_index(around, int32_t, before) : named_token(settings, "eos_token", ids);
    last = first_known(last, config->end_count ? config->end_tokens[0] : first);
    if (last == NO_TOKEN)
        return fail_input(error, "neither " HUB_TOKENIZER_SETTINGS " nor config.json names the token that ends a text");
    json_object_update_new(keys, json_pack("{si si sb sb}", "tokenizer.ggml.bos_token_id", first_known(first, last),
                                           "tokenizer.ggml.eos_token_id", last, "tokenizer.ggml.add_bos_token", before,
                                           "tokenizer.ggml.add_eos_token", after));
    json_t *unknown = json_object_get(json_object_get(tokenizer_content(tokenizer)->root, "model"), "unk_token");
    json_object_set(keys, "tokenizer.ggml.unknown_token_id", json_object_get(ids, json_string_value(unknown)));
    json_object_set(keys, "tokenizer.ggml.padding_token_id",
                    json_object_get(ids, tokenizer_settings_token(settings, "pad_token", "")));
    return true;
}

// One template, or a list of them with names.
static void add_chat_templates(json_t *keys, json_t *templates) {
    if (json_is_string(templates))
        json_object_set(keys, "tokenizer.chat_template", templates);
    size_t i;
    json_t *each;
    json_array_foreach(templates, i, each) {
        const char *name = json_member_text(each, "name", "default");
        g_autofree char *key =
            g_strconcat("tokenizer.chat_template", g_str_equal(name, "default") ? NULL : ".", name, NULL);
        json_object_set_new(keys, key, json_string(json_member_text(each, "template", NULL)));
    }
}

bool gguf_tokenizer_add(json_t *keys, const Tokenizer *tokenizer, const ModelConfig *config, GError **error) {
    const TokenizerFile *content = tokenizer_content(tokenizer);
    json_t *model = json_object_get(content->root, "model");
    if (!content->merges || !says(model, "continuing_subword_prefix", "") || !says(model, "end_of_word_suffix", ""))
        return fail_input(error, "kvcal exports only tokenizers that are plain BPE");
    const char *rule = find_word_rule(content->root, error);
    g_autoptr(json_t) settings = rule ? tokenizer_settings_read(tokenizer_path(tokenizer), error) : NULL;
    if (!settings)
        return false;
    bool marks_spaces = g_str_equal(rule, "default");
    json_object_update_new(keys, json_pack("{ss ss}", "tokenizer.ggml.model", marks_spaces ? "llama" : "gpt2",
                                           "tokenizer.ggml.pre", rule));
    g_autoptr(json_t) ids = add_tokens(keys, tokenizer, config->vocabulary, marks_spaces);
    if (marks_spaces)
        json_object_update_new(keys, json_pack("{so sb}", "tokenizer.ggml.scores",
                                               merge_scores(content->merges, ids, config->vocabulary),
                                               "tokenizer.ggml.add_space_prefix", prepends_space(tokenizer)));
    else
        json_object_set_new(keys, "tokenizer.ggml.merges", merge_texts(content->merges));
    add_chat_templates(keys, json_object_get(settings, "chat_template"));
    return add_ends(keys, tokenizer, config, settings, ids, error);
}
