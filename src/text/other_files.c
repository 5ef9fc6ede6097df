#include "text/other_files.h"

#include "text/vocabulary.h"

enum { MAX_WORK = 1 << 28 }; // the sum of the tokens' squared sizes

bool merges_derive(TokenizerFile *file, const uint32_t *ranks, GError **error) {
    g_auto(Vocabulary) vocabulary = {0};
    if (!vocabulary_build(&vocabulary, file->entries, error))
        return false;
    file->merges = g_array_new(false, false, sizeof(MergeRule));
    size_t work = 0;
    for (guint i = 0; i < file->entries->len; i++) {
        VocabularyEntry entry = g_array_index(file->entries, VocabularyEntry, i);
        if (entry.text.size > MAX_TOKEN_BYTES)
            return fail_input(error, "token %d has more than %d bytes", entry.id, MAX_TOKEN_BYTES);
        work += entry.text.size * entry.text.size;
        if (work > MAX_WORK || file->merges->len > MAX_MERGES)
            return fail_input(error,
                              "it has too many long tokens: their squared sizes pass 2^28, or their merges 2^22");
        for (size_t cut = 1; ranks[entry.id] && cut < entry.text.size; cut++) {
            if ((entry.text.data[cut] & 0xC0) == 0x80)
                continue;
            MergeRule rule = {span_slice(entry.text, 0, cut), span_slice(entry.text, cut, entry.text.size),
                              ranks[entry.id]};
            int32_t right = vocabulary_find(&vocabulary, rule.right);
            int32_t left = right == NO_TOKEN ? NO_TOKEN : vocabulary_find(&vocabulary, rule.left);
            if (left != NO_TOKEN && ranks[left] && ranks[right])
                g_array_append_val(file->merges, rule);
        }
    }
    return true;
}

void added_token_append(TokenizerFile *file, Span text, int32_t id, json_t *flags) {
    if (json_array_size(json_object_get(file->root, "added_tokens")) > MAX_ADDED_TOKENS)
        return; // the list will be refused
    json_t *token = json_pack("{ss% si sb}", "content", text.data, text.size, FIXED_ID, id, "normalized", false);
    for (const char *const *flag = (const char *const[]){"single_word", "lstrip", "rstrip", "special", NULL}; *flag;
         flag++)
        json_object_set_new(token, *flag, json_boolean(json_is_true(json_object_get(flags, *flag))));
    if (!json_object_get(file->root, "added_tokens"))
        json_object_set_new(file->root, "added_tokens", json_array());
    json_array_append_new(json_object_get(file->root, "added_tokens"), token);
}
