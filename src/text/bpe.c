#include "text/bpe.h"

enum { SHORT_CHARACTERS = 0x800, JOINT_BITS = 20, CACHED_SYMBOLS = 15, MAX_CACHE_BITS = 15 };

typedef struct {
    int32_t left, right, token;
    uint32_t rank; // from 1; 0 marks a free slot
} Merge;

typedef struct {
    gunichar first, last;
} Ends;

struct Bpe {
    const Vocabulary *vocabulary;
    Merge *merges; // [1 << merge_bits], open addressing
    int merge_bits;
    int32_t *merged; // [rank]: the token that the last merge of that rank makes
    Ends *ends;      // [id]: the token's outer characters
    // A bit for each pair of characters, hashed, that some merge brings together. Between any other pair a word can be
    // cut without changing its tokens, so a text that is one word still falls into short runs, which repeat.
    uint8_t joints[1 << JOINT_BITS >> 3];
    int32_t character_ids[SHORT_CHARACTERS], byte_ids[256], unknown;
    int fuse_unknown, ignore_merges;
};

static Merge *find_merge(const Bpe *bpe, int32_t left, int32_t right) {
    size_t mask = ((size_t)1 << bpe->merge_bits) - 1;
    for (size_t i = hash_step(0, (uint64_t)left << 32 | right) >> (64 - bpe->merge_bits);; i = (i + 1) & mask) {
        Merge *merge = &bpe->merges[i];
        if (!merge->rank || (merge->left == left && merge->right == right))
            return merge;
    }
}

static size_t joint_bit(const Bpe *bpe, int32_t left, int32_t right) {
    return hash_step(0, (uint64_t)bpe->ends[left].last << 32 | bpe->ends[right].first) >> (64 - JOINT_BITS);
}

static bool may_join(const Bpe *bpe, int32_t left, int32_t right) {
    size_t bit = joint_bit(bpe, left, right);
    return bpe->joints[bit / 8] >> bit % 8 & 1;
}

static bool read_options(Bpe *bpe, json_t *model, GError **error) {
    Span unknown = {0};
    const char *prefix = "", *suffix = "";
    double dropout = 0;
    int byte_fallback = false;
    if (!fields_read(model, "model", error, "{s?s%, s?s, s?s, s?F, s?b, s?b, s?b}", "unk_token", &unknown.data,
                     &unknown.size, "continuing_subword_prefix", &prefix, "end_of_word_suffix", &suffix, "dropout",
                     &dropout, "byte_fallback", &byte_fallback, "fuse_unk", &bpe->fuse_unknown, "ignore_merges",
                     &bpe->ignore_merges))
        return false;
    const char *refused = *prefix        ? "continuing_subword_prefix"
                          : *suffix      ? "end_of_word_suffix"
                          : dropout != 0 ? "dropout"
                                         : NULL;
    if (refused)
        return fail_input(error, "BPE with %s is not supported", refused);
    vocabulary_find_bytes(bpe->byte_ids, bpe->vocabulary, byte_fallback);
    bpe->unknown = unknown.data ? vocabulary_find(bpe->vocabulary, unknown) : NO_TOKEN;
    return !unknown.size || bpe->unknown != NO_TOKEN ||
           fail_input(error, "the unk_token '%s' is not in the vocab", unknown.data);
}

static void index_characters(Bpe *bpe) {
    for (gunichar code = 0; code < SHORT_CHARACTERS; code++) {
        char bytes[6];
        bpe->character_ids[code] = vocabulary_find(bpe->vocabulary, (Span){bytes, g_unichar_to_utf8(code, bytes)});
    }
    bpe->ends = g_new0(Ends, bpe->vocabulary->id_limit);
    for (int32_t id = 0; id < bpe->vocabulary->id_limit; id++) {
        Span text = bpe->vocabulary->texts[id];
        if (text.size)
            bpe->ends[id] = (Ends){g_utf8_get_char(text.data), g_utf8_get_char(span_last_character(text).data)};
    }
}

static bool index_merges(Bpe *bpe, const GArray *rules, GError **error) {
    bpe->merge_bits = g_bit_storage(rules->len + rules->len / 2);
    bpe->merges = g_new0(Merge, (size_t)1 << bpe->merge_bits);
    bpe->merged = g_new0(int32_t, MAX(rules->len, (guint)bpe->vocabulary->count) + 1);
    g_autoptr(GString) joined = g_string_new(NULL);
    for (guint i = 0; i < rules->len; i++) {
        MergeRule rule = g_array_index(rules, MergeRule, i);
        uint32_t rank = rule.rank;
        span_append(g_string_truncate(joined, 0), rule.left);
        span_append(joined, rule.right);
        int32_t left = vocabulary_find(bpe->vocabulary, rule.left),
                right = vocabulary_find(bpe->vocabulary, rule.right);
        bpe->merged[rank] = vocabulary_find(bpe->vocabulary, span_of(joined));
        if (left == NO_TOKEN || right == NO_TOKEN || bpe->merged[rank] == NO_TOKEN)
            return fail_input(error, "merge %u needs a token that is not in the vocab", rank);
        *find_merge(bpe, left, right) = (Merge){left, right, bpe->merged[rank], rank};
        size_t bit = joint_bit(bpe, left, right);
        bpe->joints[bit / 8] |= 1 << bit % 8;
    }
    return true;
}

static bool build(Bpe *bpe, Vocabulary *vocabulary, const TokenizerFile *file, GError **error) {
    if (!file->entries || file->scores || !file->merges)
        return fail_input(error, "a BPE model needs a vocab object and a list of merges");
    bpe->vocabulary = vocabulary;
    if (!vocabulary_build(vocabulary, file->entries, error) ||
        !read_options(bpe, json_object_get(file->root, "model"), error))
        return false;
    index_characters(bpe);
    return index_merges(bpe, file->merges, error);
}

Bpe *bpe_read(Vocabulary *vocabulary, const TokenizerFile *file, GError **error) {
    Bpe *bpe = g_new0(Bpe, 1);
    if (!build(bpe, vocabulary, file, error))
        g_clear_pointer(&bpe, bpe_free);
    return bpe;
}

void bpe_free(Bpe *bpe) {
    g_free(bpe->merges);
    g_free(bpe->merged);
    g_free(bpe->ends);
    g_free(bpe);
}

typedef struct {
    int32_t symbol_count, id_count;
    int32_t symbols[CACHED_SYMBOLS], ids[CACHED_SYMBOLS];
} CachedRun;

typedef struct {
    int32_t previous, next;
} Link;

struct BpeEncoder {
    const Bpe *bpe;
    GArray *ids;
    CachedRun *cache; // [1 << cache_bits]; a newcomer evicts
    int cache_bits;
    // The run being gathered or merged.
    int32_t count, capacity;
    int32_t *symbols; // [capacity]; NO_TOKEN once merged into the one before
    Link *links;      // [capacity]
    uint64_t *heap;   // [2 * capacity]: rank << 32 | position. A merge takes one and adds up to two.
    size_t heap_size;
};

BpeEncoder *bpe_encoder_new(const Bpe *bpe, size_t text_size, GArray *ids) {
    BpeEncoder *encoder = g_new(BpeEncoder, 1);
    int bits = MIN(g_bit_storage(text_size / 32 + 1), MAX_CACHE_BITS);
    *encoder = (BpeEncoder){.bpe = bpe, .ids = ids, .cache = g_new0(CachedRun, 1 << bits), .cache_bits = bits};
    return encoder;
}

void bpe_encoder_free(BpeEncoder *encoder) {
    g_free(encoder->cache);
    g_free(encoder->symbols);
    g_free(encoder->links);
    g_free(encoder->heap);
    g_free(encoder);
}

// Of the symbol at `position` and the next; its rank is 0 if they do not merge.
static Merge pair_merge(const BpeEncoder *encoder, int32_t position) {
    if (position < 0 || encoder->symbols[position] == NO_TOKEN || encoder->links[position].next == encoder->count)
        return (Merge){0};
    return *find_merge(encoder->bpe, encoder->symbols[position], encoder->symbols[encoder->links[position].next]);
}

static void push_pair(BpeEncoder *encoder, int32_t position) {
    uint64_t rank = pair_merge(encoder, position).rank;
    if (!rank)
        return;
    uint64_t *heap = encoder->heap, pair = rank << 32 | position;
    size_t at = encoder->heap_size++;
    for (; at && heap[(at - 1) / 2] > pair; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = pair;
}

static uint64_t pop_pair(BpeEncoder *encoder) {
    size_t size = --encoder->heap_size, at = 0;
    uint64_t *heap = encoder->heap, top = heap[0], last = heap[size];
    for (size_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

// Lowest rank first, then leftmost. Leaves the tokens at the front of `symbols` and gives their number.
static int32_t merge_run(BpeEncoder *encoder) {
    int32_t *symbols = encoder->symbols, count = encoder->count;
    Link *links = encoder->links;
    for (int32_t i = 0; i < count; i++) {
        links[i] = (Link){i - 1, i + 1};
        push_pair(encoder, i);
    }
    while (encoder->heap_size) {
        uint64_t pair = pop_pair(encoder);
        int32_t at = pair & UINT32_MAX;
        Merge merge = pair_merge(encoder, at);
        // Another merge may have got to one of the two first.
        if (!merge.rank || (merge.rank != pair >> 32 && merge.token != encoder->bpe->merged[pair >> 32]))
            continue;
        symbols[at] = merge.token;
        symbols[links[at].next] = NO_TOKEN;
        links[at].next = links[links[at].next].next;
        if (links[at].next < count)
            links[links[at].next].previous = at;
        push_pair(encoder, links[at].previous);
        push_pair(encoder, at);
    }
    int32_t kept = 0;
    for (int32_t at = 0; at < count; at = links[at].next)
        symbols[kept++] = symbols[at];
    return kept;
}

static void finish_run(BpeEncoder *encoder) {
    int32_t *symbols = encoder->symbols, count = encoder->count;
    if (count < 2 || count > CACHED_SYMBOLS) {
        g_array_append_vals(encoder->ids, symbols, merge_run(encoder));
    } else {
        uint64_t hash = count;
        for (int32_t i = 0; i < count; i++)
            hash = hash_step(hash, symbols[i]);
        CachedRun *cached = &encoder->cache[hash >> (64 - encoder->cache_bits)];
        if (cached->symbol_count != count || memcmp(cached->symbols, symbols, count * sizeof *symbols) != 0) {
            cached->symbol_count = count;
            memcpy(cached->symbols, symbols, count * sizeof *symbols);
            cached->id_count = merge_run(encoder);
            memcpy(cached->ids, symbols, cached->id_count * sizeof *symbols);
        }
        g_array_append_vals(encoder->ids, cached->ids, cached->id_count);
    }
    encoder->count = 0;
}

static void add_symbol(BpeEncoder *encoder, int32_t id) {
    if (encoder->count && !may_join(encoder->bpe, encoder->symbols[encoder->count - 1], id))
        finish_run(encoder);
    if (encoder->count == encoder->capacity) {
        encoder->capacity = MIN(2 * (int64_t)encoder->capacity + 64, INT32_MAX);
        encoder->symbols = g_renew(int32_t, encoder->symbols, encoder->capacity);
        encoder->links = g_renew(Link, encoder->links, encoder->capacity);
        encoder->heap = g_renew(uint64_t, encoder->heap, 2 * (size_t)encoder->capacity);
    }
    encoder->symbols[encoder->count++] = id;
}

static bool add_bytes(BpeEncoder *encoder, Span character) {
    const int32_t *byte_ids = encoder->bpe->byte_ids;
    for (size_t i = 0; i < character.size; i++)
        if (byte_ids[(uint8_t)character.data[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.size; i++)
        add_symbol(encoder, byte_ids[(uint8_t)character.data[i]]);
    return true;
}

static int32_t character_id(const Bpe *bpe, Span character) {
    const uint8_t *bytes = (const uint8_t *)character.data;
    if (character.size > 2)
        return vocabulary_find(bpe->vocabulary, character);
    return bpe->character_ids[character.size == 1 ? bytes[0] : (bytes[0] & 0x1F) << 6 | (bytes[1] & 0x3F)];
}

void bpe_encode_word(void *context, Span word) {
    BpeEncoder *encoder = context;
    const Bpe *bpe = encoder->bpe;
    int32_t whole = bpe->ignore_merges ? vocabulary_find(bpe->vocabulary, word) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        g_array_append_val(encoder->ids, whole);
        return;
    }
    bool owes_unknown = false; // as in the library, byte tokens overtake it
    while (word.size) {
        Span character = span_first_character(word);
        word = span_slice(word, character.size, word.size);
        int32_t id = character_id(bpe, character);
        if (id == NO_TOKEN && add_bytes(encoder, character))
            continue;
        if (owes_unknown && (id != NO_TOKEN || !bpe->fuse_unknown))
            add_symbol(encoder, bpe->unknown);
        owes_unknown = id == NO_TOKEN && bpe->unknown != NO_TOKEN;
        if (id != NO_TOKEN)
            add_symbol(encoder, id);
    }
    if (owes_unknown)
        add_symbol(encoder, bpe->unknown);
    finish_run(encoder);
}
