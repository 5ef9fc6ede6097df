#include "text/added_tokens.h"

enum { MAX_ADDED_BYTES = 1 << 23 };

typedef struct {
    GString *text; // normalized, if the token is
    json_t *entry;
    int32_t id;
    int single_word, lstrip, rstrip, normalized;
} Token;

// A trie over bytes. Node 0 is the root for raw text, and node 1 the root for normalized text.
struct AddedTokens {
    GHashTable *by_id;    // owns the tokens
    GHashTable *children; // edge_key to node
    GPtrArray *endings;   // [node]: the Token that ends there, or NULL
    bool starts[2][256];  // the roots' edges, to pass over most of a text without hashing
    Pattern *word_character;
};

static void *edge_key(size_t node, char byte) {
    return GSIZE_TO_POINTER(node << 8 | (uint8_t)byte);
}

static size_t child_node(const AddedTokens *added, size_t node, char byte) {
    return GPOINTER_TO_SIZE(g_hash_table_lookup(added->children, edge_key(node, byte)));
}

static void index_token([[maybe_unused]] void *id, void *value, void *context) {
    AddedTokens *added = context;
    Token *token = value;
    if (!token->text->len)
        return;
    size_t node = token->normalized;
    added->starts[node][(uint8_t)token->text->str[0]] = true;
    for (const char *at = token->text->str; at < token->text->str + token->text->len; at++) {
        if (!child_node(added, node, *at)) {
            g_hash_table_insert(added->children, edge_key(node, *at), GSIZE_TO_POINTER(added->endings->len));
            g_ptr_array_add(added->endings, NULL);
        }
        node = child_node(added, node, *at);
    }
    added->endings->pdata[node] = token;
}

static void token_free(void *token) {
    string_free(((Token *)token)->text);
    g_free(token);
}

// Like the library, this numbers new tokens on from the vocabulary and ignores the ids in the file.
static bool read_tokens(AddedTokens *added, json_t *list, const Vocabulary *vocabulary, const Normalizer *normalizer,
                        GError **error) {
    if (list && !json_is_array(list))
        return fail_input(error, "added_tokens is not a list");
    if (json_array_size(list) > MAX_ADDED_TOKENS)
        return fail_input(error, "it has more than %d added tokens", MAX_ADDED_TOKENS);
    size_t bytes = 0;
    g_auto(Matcher) matcher = matcher_make(0);
    g_autoptr(json_t) new_ids = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        Token token = {.entry = json_array_get(list, i)};
        Span content;
        if (!fields_read(token.entry, "added token", error, "{s:s%, s:b, s:b, s:b, s:b}", "content", &content.data,
                         &content.size, "single_word", &token.single_word, "lstrip", &token.lstrip, "rstrip",
                         &token.rstrip, "normalized", &token.normalized))
            return false;
        if (!content.size)
            continue;
        json_t *fixed = json_object_get(token.entry, FIXED_ID);
        token.id = fixed ? CLAMP(json_integer_value(fixed), 0, MAX_ID) : vocabulary_find(vocabulary, content);
        if (token.id == NO_TOKEN) {
            if (!json_object_getn(new_ids, content.data, content.size))
                json_object_setn_new(new_ids, content.data, content.size,
                                     json_integer(vocabulary->count + json_object_size(new_ids)));
            token.id = json_integer_value(json_object_getn(new_ids, content.data, content.size));
        }
        token.text = token.normalized ? normalizer_apply(normalizer, &matcher, content, &(bool){false})
                                      : g_string_new_len(content.data, content.size);
        g_hash_table_insert(added->by_id, GINT_TO_POINTER(token.id), g_memdup2(&token, sizeof token));
        bytes += token.text->len;
        if (token.text->len > MAX_TOKEN_BYTES || bytes > MAX_ADDED_BYTES)
            return fail_input(error, "its added tokens have more than 8 MiB, or one more than %d bytes",
                              MAX_TOKEN_BYTES);
    }
    g_hash_table_foreach(added->by_id, index_token, added);
    return matcher_check(&matcher, error);
}

AddedTokens *added_tokens_read(json_t *root, const Vocabulary *vocabulary, const Normalizer *normalizer,
                               GError **error) {
    AddedTokens *added = g_new0(AddedTokens, 1);
    added->by_id = g_hash_table_new_full(NULL, NULL, NULL, token_free);
    added->children = g_hash_table_new(NULL, NULL);
    added->endings = g_ptr_array_new();
    g_ptr_array_set_size(added->endings, 2);
    added->word_character = pattern_regex(SPAN("[\\w\\x{200C}\\x{200D}]"), error);
    if (!added->word_character ||
        !read_tokens(added, json_object_get(root, "added_tokens"), vocabulary, normalizer, error))
        g_clear_pointer(&added, added_tokens_free);
    return added;
}

void added_tokens_free(AddedTokens *added) {
    g_hash_table_unref(added->by_id);
    g_hash_table_unref(added->children);
    g_ptr_array_unref(added->endings);
    pattern_free(added->word_character);
    g_free(added);
}

Span added_tokens_text(const AddedTokens *added, int32_t id) {
    const Token *token = g_hash_table_lookup(added->by_id, GINT_TO_POINTER(id));
    return token ? span_of(token->text) : (Span){0};
}

json_t *added_tokens_entry(const AddedTokens *added, int32_t id) {
    const Token *token = g_hash_table_lookup(added->by_id, GINT_TO_POINTER(id));
    return token ? token->entry : NULL;
}

// The leftmost token that is left, and of those the longest. It ends at `scan->searched`.
static const Token *find_token(const AddedTokens *added, AddedTokenScan *scan) {
    Span text = scan->text;
    for (size_t start = scan->searched; start < text.size; start++) {
        if (!added->starts[scan->normalized][(uint8_t)text.data[start]])
            continue;
        const Token *longest = NULL;
        for (size_t at = start, node = scan->normalized; at < text.size; at++) {
            node = child_node(added, node, text.data[at]);
            if (!node)
                break;
            if (added->endings->pdata[node])
                longest = added->endings->pdata[node];
        }
        if (longest) {
            scan->searched = start + longest->text->len;
            return longest;
        }
    }
    return NULL;
}

static bool touches_word(const AddedTokens *added, Matcher *matcher, Span before, Span after) {
    const Pattern *word = added->word_character;
    return (before.size && pattern_next(word, matcher, span_last_character(before), &(Match){0})) ||
           (after.size && pattern_next(word, matcher, span_first_character(after), &(Match){0}));
}

bool added_tokens_next(const AddedTokens *added, Matcher *matcher, AddedTokenScan *scan, Span *plain, int32_t *id) {
    Span text = scan->text;
    for (const Token *token; (token = find_token(added, scan));) {
        size_t end = scan->searched, start = end - token->text->len;
        Span after = span_slice(text, end, text.size);
        if (token->single_word && touches_word(added, matcher, span_slice(text, 0, start), after))
            continue;
        // The search goes on inside white space that a token has stripped, so a token may start before `done`.
        *plain = span_slice(text, scan->done, MAX(start, scan->done));
        if (token->lstrip) {
            plain->size -= span_trailing_space(*plain);
            start = scan->done + plain->size;
        }
        if (token->rstrip)
            end = scan->space_end = end < scan->space_end ? scan->space_end : end + span_leading_space(after);
        *id = start < end ? token->id : NO_TOKEN;
        scan->done = end;
        return true;
    }
    *plain = span_slice(text, scan->done, text.size);
    *id = NO_TOKEN;
    scan->done = scan->searched = text.size;
    return plain->size > 0;
}
