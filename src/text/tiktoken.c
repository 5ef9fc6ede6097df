#include "text/other_files.h"

#define ENCODING "cl100k_base"

static const char words[] =
    "'(?i:[sdmt]|ll|ve|re)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
    "|\\s+\\z|\\s*[\\r\\n]|\\s+(?!\\S)|\\s";

static const struct {
    const char *text;
    int32_t id;
} specials[] = {{"<|endoftext|>", 100257},
                {"<|fim_prefix|>", 100258},
                {"<|fim_middle|>", 100259},
                {"<|fim_suffix|>", 100260},
                {"<|endofprompt|>", 100276}};

static bool add_line(TokenizerFile *file, char *line, GString *spelled) {
    char *space = strchr(line, ' ');
    guint64 rank;
    if (!space || space == line || !g_ascii_string_to_unsigned(space + 1, 10, 0, specials[0].id - 1, &rank, NULL) ||
        rank != file->entries->len)
        return false;
    *space = '\0';
    Span bytes = {.data = line};
    if (strlen(line) % 4 || !g_base64_decode_inplace(line, &bytes.size))
        return false;
    byte_level_spell(g_string_truncate(spelled, 0), bytes);
    VocabularyEntry entry = {{g_string_chunk_insert(file->unescaped, spelled->str), spelled->len}, (int32_t)rank};
    g_array_append_val(file->entries, entry);
    return true;
}

bool tiktoken_read(TokenizerFile *file, const char *encoding, GError **error) {
    if (!g_str_equal(encoding, ENCODING))
        return fail_input(error, "a tiktoken file does not say how to cut words, and kvcal knows that only for one "
                                 "named " ENCODING ".tiktoken; convert it to a tokenizer.json with transformers");
    g_autofree char *text = g_strndup(g_bytes_get_data(file->bytes, NULL), g_bytes_get_size(file->bytes));
    g_autoptr(GString) spelled = g_string_new(NULL);
    g_autoptr(GArray) ranks = g_array_new(false, false, sizeof(uint32_t));
    file->entries = g_array_new(false, false, sizeof(VocabularyEntry));
    int single_bytes = 0;
    for (char *rest = text, *line; (line = strtok_r(rest, "\r\n", &rest));) {
        if (!add_line(file, line, spelled))
            return fail_input(error, "line %u is not a token in Base64 and the next rank", file->entries->len + 1);
        g_array_append_val(ranks, file->entries->len);
        single_bytes += g_utf8_strlen(spelled->str, -1) == 1;
    }
    if (single_bytes != 256)
        return fail_input(error, "it does not have all 256 bytes as tokens");
    for (size_t i = 0; i < G_N_ELEMENTS(specials); i++)
        added_token_append(file, (Span){specials[i].text, strlen(specials[i].text)}, specials[i].id, NULL);
    g_autoptr(json_t) split = json_pack("{ss s{ss} ss sb}", "type", "Split", "pattern", "Regex", words, "behavior",
                                        "Isolated", "invert", false);
    g_autoptr(json_t) spell =
        json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space", false, "use_regex", false);
    json_object_update_new(file->root,
                           json_pack("{s{sb} s{ss s[OO]} sO}", "model", "ignore_merges", true, "pre_tokenizer", "type",
                                     "Sequence", "pretokenizers", split, spell, "decoder", spell));
    return merges_derive(file, (const uint32_t *)ranks->data, error);
}
