// Added tokens are cut out, and the rest goes through the normalizer, the pre-tokenizer and the model.
#include "text/tokenizer.h"

#include "base/file.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/detokenizer.h"
#include "text/other_files.h"
#include "text/pretokenizer.h"
#include "text/tokenizer_settings.h"
#include "text/unigram.h"

enum { MAX_TEXT_BYTES = 1 << 30 }; // token counts stay within 32 bits
enum { MAX_FILE_BYTES = 1 << 28, MAX_TEMPLATE_IDS = 256 };

struct Tokenizer {
    char *path;
    TokenizerFile file; // the stages borrow from it
    Vocabulary vocabulary;
    Bpe *bpe; // or
    Unigram *unigram;
    Normalizer *normalizer;
    Pretokenizer *pretokenizer;
    AddedTokens *added;
    Detokenizer *decoder;
    GArray *prefix, *suffix; // int32_t: the template around the text
};

static Span token_text(const Tokenizer *tokenizer, int32_t id) {
    Span text = added_tokens_text(tokenizer->added, id);
    return text.data ? text : vocabulary_text(&tokenizer->vocabulary, id);
}

static bool add_template_id(const Tokenizer *tokenizer, GArray *side, const json_t *number, GError **error) {
    int32_t id = json_integer_value(number);
    if (!json_is_integer(number) || id != json_integer_value(number) || !token_text(tokenizer, id).data)
        return fail_input(error, "the post-processor adds an id that no token has");
    g_array_append_val(side, id);
    return side->len <= MAX_TEMPLATE_IDS ||
           fail_input(error, "the post-processor adds more than %d ids at one end", MAX_TEMPLATE_IDS);
}

static bool read_template(Tokenizer *tokenizer, json_t *step, GError **error) {
    json_t *pieces = json_object_get(step, "single"), *specials = json_object_get(step, "special_tokens");
    int texts = 0;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        json_t *piece = json_array_get(pieces, i);
        if (g_str_equal(json_member_text(json_object_get(piece, "Sequence"), "id", ""), "A")) {
            texts++;
            continue;
        }
        const char *name;
        if (!fields_read(piece, "template", error, "{s:{s:s}}", "SpecialToken", "id", &name))
            return false;
        json_t *ids = json_object_get(json_object_get(specials, name), "ids");
        if (!json_is_array(ids))
            return fail_input(error, "the template gives no ids for '%s'", name);
        for (size_t j = 0; j < json_array_size(ids); j++)
            if (!add_template_id(tokenizer, texts ? tokenizer->suffix : tokenizer->prefix, json_array_get(ids, j),
                                 error))
                return false;
    }
    return texts == 1 || fail_input(error, "a template that has the text %d times is not supported", texts);
}

static bool add_post_processor(void *stage, json_t *step, const char *type, GError **error) {
    Tokenizer *tokenizer = stage;
    if (g_str_equal(type, "ByteLevel")) // it changes only offsets
        return true;
    if (tokenizer->prefix->len || tokenizer->suffix->len)
        return fail_input(error, "the post-processor %s is not supported after one that adds tokens", type);
    if (g_str_equal(type, "TemplateProcessing"))
        return read_template(tokenizer, step, error);
    if (g_str_equal(type, "RobertaProcessing") || g_str_equal(type, "BertProcessing"))
        return add_template_id(tokenizer, tokenizer->prefix, json_array_get(json_object_get(step, "cls"), 1), error) &&
               add_template_id(tokenizer, tokenizer->suffix, json_array_get(json_object_get(step, "sep"), 1), error);
    return fail_input(error, "the post-processor %s is not supported", type);
}

static bool read_model(Tokenizer *tokenizer, const TokenizerFile *file, GError **error) {
    json_t *model = json_object_get(file->root, "model");
    if (!model)
        return fail_input(error, "it has no model");
    // Old files do not name the type.
    const char *type = json_member_text(model, "type",
                                        file->merges   ? "BPE"
                                        : file->scores ? "Unigram"
                                                       : "without merges");
    if (g_str_equal(type, "Unigram")) {
        tokenizer->unigram = unigram_read(&tokenizer->vocabulary, file, error);
        return tokenizer->unigram != NULL;
    }
    if (!g_str_equal(type, "BPE"))
        return fail_input(error, "the tokenizer model %s is not supported", type);
    tokenizer->bpe = bpe_read(&tokenizer->vocabulary, file, error);
    return tokenizer->bpe != NULL;
}

// The path's ending tells the format.
static bool parse_file(TokenizerFile *file, const char *path, GError **error) {
    size_t size = g_bytes_get_size(file->bytes);
    if (!size || size > MAX_FILE_BYTES)
        return fail_input(error, "the file is %s", size ? "over 256 MiB" : "empty");
    g_autofree char *name = g_path_get_basename(path);
    if (g_str_has_suffix(name, ".tiktoken")) {
        *strrchr(name, '.') = '\0';
        return tiktoken_read(file, name, error);
    }
    if (!g_str_has_suffix(name, ".model"))
        return tokenizer_file_parse(file, error);
    g_autoptr(json_t) settings = tokenizer_settings_read(path, error);
    return settings && sentencepiece_read(file, settings, error);
}

// DeepSeek's models were trained with BOS, and ask for it only in tokenizer_config.json.
static bool add_bos_of_settings(Tokenizer *tokenizer, GError **error) {
    if (tokenizer->prefix->len || !g_str_has_suffix(tokenizer->path, ".json"))
        return true;
    g_autoptr(json_t) settings = tokenizer_settings_read(tokenizer->path, error);
    const char *bos = tokenizer_settings_token(settings, "bos_token", NULL);
    if (!bos || !json_is_true(json_object_get(settings, "add_bos_token")))
        return settings != NULL;
    g_autoptr(GArray) ids = tokenizer_encode(tokenizer, bos, strlen(bos), false, error);
    if (!ids)
        return false;
    g_array_append_vals(tokenizer->prefix, ids->data, ids->len);
    return ids->len == 1 || fail_input(error, HUB_TOKENIZER_SETTINGS " asks for the BOS '%s', which is no token", bos);
}

static bool read_stages(Tokenizer *tokenizer, GBytes *bytes, GError **error) {
    tokenizer->file = tokenizer_file_new(bytes);
    if (!parse_file(&tokenizer->file, tokenizer->path, error))
        return false;
    json_t *root = tokenizer->file.root;
    const char *version = json_member_text(root, "version", "1.0");
    if (!g_str_equal(version, "1.0"))
        return fail_input(error, "the format version %s is not supported", version);
    return read_model(tokenizer, &tokenizer->file, error) && (tokenizer->normalizer = normalizer_read(root, error)) &&
           (tokenizer->pretokenizer = pretokenizer_read(root, error)) &&
           (tokenizer->added = added_tokens_read(root, &tokenizer->vocabulary, tokenizer->normalizer, error)) &&
           (tokenizer->decoder = detokenizer_read(root, error)) &&
           steps_read(root, "post_processor", "processors", add_post_processor, tokenizer, error) &&
           add_bos_of_settings(tokenizer, error);
}

Tokenizer *tokenizer_open(const char *path, GError **error) {
    g_autoptr(GBytes) bytes = file_map(path, error);
    if (!bytes)
        return NULL;
    g_autoptr(Tokenizer) tokenizer = g_new0(Tokenizer, 1);
    tokenizer->path = g_strdup(path);
    tokenizer->prefix = g_array_new(false, false, sizeof(int32_t));
    tokenizer->suffix = g_array_new(false, false, sizeof(int32_t));
    g_autoptr(GError) cause = NULL;
    if (read_stages(tokenizer, bytes, &cause))
        return g_steal_pointer(&tokenizer);
    error_set(error, EXIT_BAD_INPUT, "%s: %s", path, cause->message);
    return NULL;
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    g_clear_pointer(&tokenizer->bpe, bpe_free);
    g_clear_pointer(&tokenizer->unigram, unigram_free);
    g_clear_pointer(&tokenizer->normalizer, normalizer_free);
    g_clear_pointer(&tokenizer->pretokenizer, pretokenizer_free);
    g_clear_pointer(&tokenizer->added, added_tokens_free);
    g_clear_pointer(&tokenizer->decoder, detokenizer_free);
    vocabulary_clear(&tokenizer->vocabulary);
    g_array_unref(tokenizer->prefix);
    g_array_unref(tokenizer->suffix);
    tokenizer_file_clear(&tokenizer->file);
    g_free(tokenizer->path);
    g_free(tokenizer);
}

typedef struct {
    const Tokenizer *tokenizer;
    Matcher *matcher;
    WordSink *sink;
    void *model;
    GArray *ids;
} Encoding;

// Raw text comes here first, and each stretch between its added tokens comes again once it is normalized.
static void encode_text(const Encoding *encoding, Span text, bool normalized, bool leads) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    AddedTokenScan scan = {.text = text, .normalized = normalized};
    Span plain;
    for (int32_t id; added_tokens_next(tokenizer->added, encoding->matcher, &scan, &plain, &id); leads = false) {
        if (plain.size && normalized) {
            pretokenizer_split(tokenizer->pretokenizer, encoding->matcher, plain, leads, encoding->sink,
                               encoding->model);
        } else if (plain.size) {
            g_autoptr(GString) rewritten = normalizer_apply(tokenizer->normalizer, encoding->matcher, plain, &leads);
            encode_text(encoding, span_of(rewritten), true, leads);
        }
        if (id != NO_TOKEN)
            g_array_append_val(encoding->ids, id);
    }
}

GArray *tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t size, bool with_template,
                         GError **error) {
    Span whole = {size ? text : "", size};
    if (size > MAX_TEXT_BYTES || !utf8_is_valid(whole)) {
        error_set(error, EXIT_BAD_INPUT, "the text is %s", size > MAX_TEXT_BYTES ? "over 1 GiB" : "not valid UTF-8");
        return NULL;
    }
    g_autoptr(GArray) ids = g_array_sized_new(false, false, sizeof(int32_t), size / 4 + 1);
    g_auto(Matcher) matcher = matcher_make(size);
    g_autoptr(BpeEncoder) bpe = tokenizer->bpe ? bpe_encoder_new(tokenizer->bpe, size, ids) : NULL;
    g_autoptr(UnigramEncoder) unigram = bpe ? NULL : unigram_encoder_new(tokenizer->unigram, ids);
    Encoding encoding = {tokenizer, &matcher, bpe ? bpe_encode_word : unigram_encode_word, bpe ? (void *)bpe : unigram,
                         ids};
    if (with_template)
        g_array_append_vals(ids, tokenizer->prefix->data, tokenizer->prefix->len);
    encode_text(&encoding, whole, false, true);
    if (with_template)
        g_array_append_vals(ids, tokenizer->suffix->data, tokenizer->suffix->len);
    g_autoptr(GError) cause = NULL;
    if (matcher_check(&matcher, &cause))
        return g_steal_pointer(&ids);
    error_set(error, EXIT_BAD_INPUT, "%s: %s", tokenizer->path, cause->message);
    return NULL;
}

GString *tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count) {
    g_autoptr(GPtrArray) tokens = g_ptr_array_new_with_free_func(string_free);
    for (size_t i = 0; i < count; i++) {
        Span text = token_text(tokenizer, ids[i]);
        if (text.data) // a model's embedding may have more rows than there are tokens
            g_ptr_array_add(tokens, g_string_new_len(text.data, text.size));
    }
    return detokenizer_apply(tokenizer->decoder, tokens);
}

int32_t tokenizer_bos(const Tokenizer *tokenizer) {
    return tokenizer->prefix->len ? g_array_index(tokenizer->prefix, int32_t, 0) : NO_TOKEN;
}

const char *tokenizer_path(const Tokenizer *tokenizer) {
    return tokenizer->path;
}

const TokenizerFile *tokenizer_content(const Tokenizer *tokenizer) {
    return &tokenizer->file;
}

json_t *tokenizer_added_token(const Tokenizer *tokenizer, int32_t id) {
    return added_tokens_entry(tokenizer->added, id);
}

Span tokenizer_token(const Tokenizer *tokenizer, int32_t id) {
    json_t *added = json_object_get(tokenizer_added_token(tokenizer, id), "content");
    return added ? (Span){json_string_value(added), json_string_length(added)}
                 : vocabulary_text(&tokenizer->vocabulary, id);
}

int tokenizer_suffix_length(const Tokenizer *tokenizer) {
    return tokenizer->suffix->len;
}
