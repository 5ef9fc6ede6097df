#include "text/unigram.h"

#include <math.h>

enum { UNKNOWN_PENALTY = 10, MAX_VOCABULARY_BYTES = 1 << 24, FIRST_EDGE_BITS = 10 };

// An edge of the trie over the tokens' bytes. It also stands for the node that it leads to.
typedef struct {
    uint32_t parent, node; // the root is 0, so a free slot has node 0
    int32_t id;            // the token that ends here, or NO_TOKEN
    uint8_t byte;
} Edge;

struct Unigram {
    const Vocabulary *vocabulary;
    Edge *edges; // [1 << edge_bits], open addressing
    int edge_bits;
    uint32_t nodes;
    double *scores; // [id]
    double unknown_score;
    int32_t unknown, byte_ids[256];
};

static Edge *find_edge(const Unigram *unigram, uint32_t parent, uint8_t byte) {
    size_t mask = ((size_t)1 << unigram->edge_bits) - 1;
    for (size_t i = hash_step(0, (uint64_t)parent << 8 | byte) >> (64 - unigram->edge_bits);; i = (i + 1) & mask) {
        Edge *edge = &unigram->edges[i];
        if (!edge->node || (edge->parent == parent && edge->byte == byte))
            return edge;
    }
}

static void double_edges(Unigram *unigram) {
    g_autofree Edge *old = unigram->edges;
    size_t count = (size_t)1 << unigram->edge_bits++;
    unigram->edges = g_new0(Edge, 2 * count);
    for (const Edge *edge = old; edge < old + count; edge++)
        if (edge->node)
            *find_edge(unigram, edge->parent, edge->byte) = *edge;
}

static void index_token(Unigram *unigram, Span text, int32_t id) {
    for (size_t i = 0, node = 0; i < text.size; i++) {
        if (unigram->nodes >> (unigram->edge_bits - 1))
            double_edges(unigram);
        Edge *edge = find_edge(unigram, node, text.data[i]);
        if (!edge->node)
            *edge = (Edge){node, ++unigram->nodes, NO_TOKEN, text.data[i]};
        node = edge->node;
        if (i + 1 == text.size)
            edge->id = id;
    }
}

static bool build(Unigram *unigram, Vocabulary *vocabulary, const TokenizerFile *file, GError **error) {
    if (!file->scores)
        return fail_input(error, "a Unigram model needs a vocab of tokens and scores");
    json_int_t unknown;
    int byte_fallback = false;
    if (!vocabulary_build(vocabulary, file->entries, error) ||
        !fields_read(json_object_get(file->root, "model"), "Unigram model", error, "{s:I, s?b}", "unk_id", &unknown,
                     "byte_fallback", &byte_fallback))
        return false;
    if (unknown < 0 || unknown >= vocabulary->count)
        return fail_input(error, "the unk_id is not in the vocab");
    *unigram = (Unigram){.vocabulary = vocabulary,
                         .edges = g_new0(Edge, 1 << FIRST_EDGE_BITS),
                         .edge_bits = FIRST_EDGE_BITS,
                         .scores = g_memdup2(file->scores->data, vocabulary->count * sizeof(double)),
                         .unknown_score = INFINITY,
                         .unknown = unknown};
    vocabulary_find_bytes(unigram->byte_ids, vocabulary, byte_fallback);
    size_t bytes = 0;
    for (int32_t id = 0; id < vocabulary->count; id++) {
        bytes += vocabulary->texts[id].size;
        if (bytes >= MAX_VOCABULARY_BYTES || vocabulary->texts[id].size > MAX_TOKEN_BYTES)
            return fail_input(error, "the Unigram model's tokens reach 16 MiB, or one has more than %d bytes",
                              MAX_TOKEN_BYTES);
        index_token(unigram, vocabulary->texts[id], id);
        unigram->unknown_score = fmin(unigram->unknown_score, unigram->scores[id] - UNKNOWN_PENALTY);
    }
    return true;
}

Unigram *unigram_read(Vocabulary *vocabulary, const TokenizerFile *file, GError **error) {
    Unigram *unigram = g_new0(Unigram, 1);
    if (!build(unigram, vocabulary, file, error))
        g_clear_pointer(&unigram, unigram_free);
    return unigram;
}

void unigram_free(Unigram *unigram) {
    g_free(unigram->edges);
    g_free(unigram->scores);
    g_free(unigram);
}

// The best way to cut the word up to some byte.
typedef struct {
    double score;
    uint32_t size; // of its last token; 0 until there is a way
    int32_t id;
} Path;

struct UnigramEncoder {
    const Unigram *unigram;
    GArray *ids, *paths;
};

UnigramEncoder *unigram_encoder_new(const Unigram *unigram, GArray *ids) {
    UnigramEncoder encoder = {unigram, ids, g_array_new(false, true, sizeof(Path))};
    return g_memdup2(&encoder, sizeof encoder);
}

void unigram_encoder_free(UnigramEncoder *encoder) {
    g_array_unref(encoder->paths);
    g_free(encoder);
}

// Of equal ways the first stays, which has the longest last token.
static void offer(Path *from, size_t size, int32_t id, double score) {
    score += from->score;
    if (!from[size].size || score > from[size].score)
        from[size] = (Path){score, size, id};
}

static void offer_tokens(const Unigram *unigram, Path *from, Span rest, size_t character_size) {
    bool has_character = false;
    for (size_t size = 1, node = 0; size <= rest.size; size++) {
        const Edge *edge = find_edge(unigram, node, rest.data[size - 1]);
        node = edge->node;
        if (!node)
            break;
        if (edge->id != NO_TOKEN) {
            offer(from, size, edge->id, unigram->scores[edge->id]);
            has_character |= size == character_size;
        }
    }
    if (!has_character)
        offer(from, character_size, unigram->unknown, unigram->unknown_score);
}

// A run of unknown characters is one token, or its bytes. They are appended last first.
static void append_unknown(const UnigramEncoder *encoder, Span run) {
    const Unigram *unigram = encoder->unigram;
    int32_t id = vocabulary_find(unigram->vocabulary, run);
    bool has_bytes = id == NO_TOKEN;
    for (size_t i = 0; i < run.size && has_bytes; i++)
        has_bytes = unigram->byte_ids[(uint8_t)run.data[i]] != NO_TOKEN;
    if (!has_bytes)
        g_array_append_vals(encoder->ids, id == NO_TOKEN ? &unigram->unknown : &id, 1);
    for (size_t i = run.size; has_bytes && i--;)
        g_array_append_val(encoder->ids, unigram->byte_ids[(uint8_t)run.data[i]]);
}

void unigram_encode_word(void *context, Span word) {
    UnigramEncoder *encoder = context;
    const Unigram *unigram = encoder->unigram;
    Path *paths = (Path *)g_array_set_size(g_array_set_size(encoder->paths, 0), word.size + 1)->data;
    for (size_t start = 0, size; start < word.size; start += size) {
        Span rest = span_slice(word, start, word.size);
        size = span_first_character(rest).size;
        offer_tokens(unigram, paths + start, rest, size);
    }
    guint first = encoder->ids->len;
    for (size_t end = word.size, start; end; end = start) {
        start = end - paths[end].size;
        if (paths[end].id != unigram->unknown) {
            g_array_append_val(encoder->ids, paths[end].id);
            continue;
        }
        while (start && paths[start].id == unigram->unknown)
            start -= paths[start].size;
        append_unknown(encoder, span_slice(word, start, end));
    }
    int32_t *ids = (int32_t *)encoder->ids->data;
    for (guint low = first, high = encoder->ids->len - 1; low < high; low++, high--) {
        int32_t id = ids[low];
        ids[low] = ids[high];
        ids[high] = id;
    }
}
