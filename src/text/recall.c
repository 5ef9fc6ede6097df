#include "text/recall.h"

#include "base/random.h"

// In these, @ stands for a name, # for a noun and $ for the value.
static const struct {
    const char *record, *question;
} styles[] = {
    {"The code of the # that @ keeps is $.\n", "Question: What is the code of @'s #?\nAnswer: It is $.\n"},
    {"@ left the # with a note that reads \"$\".\n", "The note that @ left with the # reads \"$\".\n"},
    {"def load_@_#(path):\n    return open_store(path, key=\"$\")\n\n", "    assert load_@_#(folder).key == \"$\"\n"},
    {"static const char *const @_#[] = {\"$\", NULL};\n", "    if (strcmp(@_#[0], \"$\") != 0)\n        return -1;\n"},
    {"{\"user\": \"@\", \"item\": \"#\", \"token\": \"$\"},\n", "GET /users/@/#?token=$ HTTP/1.1\n"},
    {"| @ | # | $ |\n", "User: Look up @ in the table.\nAssistant: That row has # and $.\n"},
};

static const char *const nouns[] = {"ledger", "valve",  "garden", "ticket", "socket", "lantern", "parcel", "harbor",
                                    "buffer", "violin", "engine", "window", "basket", "cursor",  "meadow", "kettle",
                                    "socks",  "bridge", "packet", "mirror", "anchor", "pencil",  "tunnel", "orchard"};

static int draw(uint64_t *key, size_t count) {
    *key = random_key(*key, 0);
    return (int)(*key % count);
}

static void append_from(GString *text, uint64_t *key, const char *alphabet, int count) {
    for (int i = 0; i < count; i++)
        g_string_append_c(text, alphabet[draw(key, strlen(alphabet))]);
}

static void append_name(GString *text, uint64_t key) {
    for (int syllables = 3 + draw(&key, 2); syllables > 0; syllables--) {
        append_from(text, &key, "bdfghklmnprstvz", 1);
        append_from(text, &key, "aeiou", 1);
    }
}

static void append_value(GString *text, uint64_t key) {
    switch (draw(&key, 4)) {
    case 0:
        append_from(text, &key, G_CSET_DIGITS, 4 + draw(&key, 4));
        break;
    case 1:
        append_from(text, &key, G_CSET_DIGITS "abcdef", 6 + draw(&key, 5));
        break;
    case 2:
        append_from(text, &key, G_CSET_A_2_Z, 3);
        g_string_append_c(text, '-');
        append_from(text, &key, G_CSET_DIGITS, 3);
        break;
    default:
        for (int word = 0; word < 3; word++)
            g_string_append_printf(text, "%s%s", word ? " " : "", nouns[draw(&key, G_N_ELEMENTS(nouns))]);
    }
}

// All of a record follows from its key.
static bool append_tokens(GArray *ids, const Tokenizer *tokenizer, uint64_t key, bool asked, GError **error) {
    int style = draw(&key, G_N_ELEMENTS(styles));
    const char *noun = nouns[draw(&key, G_N_ELEMENTS(nouns))];
    g_autoptr(GString) text = g_string_new(NULL);
    for (const char *c = asked ? styles[style].question : styles[style].record; *c; c++)
        if (*c == '@')
            append_name(text, random_key(key, 1));
        else if (*c == '$')
            append_value(text, random_key(key, 2));
        else
            g_string_append_len(text, *c == '#' ? noun : c, *c == '#' ? -1 : 1);
    g_autoptr(GArray) more = tokenizer_encode(tokenizer, text->str, text->len, false, error);
    if (!more)
        return false;
    g_array_append_vals(ids, more->data, more->len);
    return more->len > 0 || fail_input(error, "the tokenizer has no tokens for recall text; pass --recall 0");
}

static bool generate(GArray *ids, const Tokenizer *tokenizer, int64_t context, int64_t length, uint64_t key,
                     GError **error) {
    g_autoptr(GArray) records = g_array_new(FALSE, FALSE, sizeof(uint64_t));
    do {
        uint64_t record = random_key(key, records->len + 1);
        g_array_append_val(records, record);
        if (!append_tokens(ids, tokenizer, record, false, error))
            return false;
    } while (ids->len < context);
    // Each is asked for once, in random order, before any is asked for again.
    uint64_t *keys = (uint64_t *)records->data;
    for (guint left = records->len; ids->len < length; left = left > 1 ? left - 1 : records->len) {
        int chosen = draw(&key, left);
        uint64_t record = keys[chosen];
        keys[chosen] = keys[left - 1];
        keys[left - 1] = record;
        if (!append_tokens(ids, tokenizer, record, true, error))
            return false;
    }
    return true;
}

bool recall_add_windows(Samples *samples, const Tokenizer *tokenizer, int64_t count, int64_t context, int64_t length,
                        uint64_t key, GError **error) {
    for (int64_t window = 0; window < count; window++) {
        g_autoptr(GArray) ids = g_array_new(FALSE, TRUE, sizeof(int32_t));
        g_array_set_size(ids, tokenizer_bos(tokenizer) >= 0);
        if (!generate(ids, tokenizer, context, length, random_key(key, window), error))
            return false;
        samples_add_windows(samples, (const int32_t *)ids->data, 1, length, tokenizer_bos(tokenizer));
    }
    return true;
}
