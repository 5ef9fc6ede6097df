#include "text/vocabulary.h"

// Open addressing: a GHashTable would need a key allocated for each token, and loading makes a million look-ups.
struct VocabularySlot {
    uint32_t hash; // never 0 in a slot that is taken
    int32_t id;
};

static uint32_t hash_text(Span text) {
    uint64_t hash = text.size;
    for (size_t i = 0; i < text.size; i++)
        hash = hash_step(hash, (uint8_t)text.data[i]);
    return hash >> 32 | 1;
}

// The slot that holds `text`, or the free one where it belongs.
static struct VocabularySlot *find_slot(const Vocabulary *vocabulary, Span text, uint32_t hash) {
    uint32_t mask = (1U << vocabulary->slot_bits) - 1;
    for (uint32_t i = hash >> (32 - vocabulary->slot_bits);; i = (i + 1) & mask) {
        struct VocabularySlot *slot = &vocabulary->slots[i];
        if (!slot->hash || (slot->hash == hash && vocabulary->texts[slot->id].size == text.size &&
                            span_starts_with(vocabulary->texts[slot->id], text)))
            return slot;
    }
}

bool vocabulary_build(Vocabulary *vocabulary, const GArray *entries, GError **error) {
    const VocabularyEntry *entry = (const VocabularyEntry *)entries->data;
    *vocabulary = (Vocabulary){.count = entries->len, .slot_bits = g_bit_storage(entries->len) + 1};
    size_t size = 1;
    for (guint i = 0; i < entries->len; i++) {
        vocabulary->id_limit = MAX(vocabulary->id_limit, entry[i].id + 1);
        size += entry[i].text.size;
    }
    vocabulary->texts = g_new0(Span, vocabulary->id_limit);
    vocabulary->slots = g_new0(struct VocabularySlot, (size_t)1 << vocabulary->slot_bits);
    char *next = vocabulary->characters = g_malloc(size);
    for (guint i = 0; i < entries->len; i++) {
        Span text = entry[i].text;
        uint32_t hash = hash_text(text);
        struct VocabularySlot *slot = find_slot(vocabulary, text, hash);
        if (slot->hash || vocabulary->texts[entry[i].id].data)
            return fail_input(error, "the token '%.*s' or its id %d is in the vocab twice", (int)text.size, text.data,
                              entry[i].id);
        *slot = (struct VocabularySlot){hash, entry[i].id};
        vocabulary->texts[slot->id] = (Span){next, text.size};
        next = mempcpy(next, text.data, text.size);
    }
    return true;
}

void vocabulary_clear(Vocabulary *vocabulary) {
    g_clear_pointer(&vocabulary->texts, g_free);
    g_clear_pointer(&vocabulary->characters, g_free);
    g_clear_pointer(&vocabulary->slots, g_free);
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Span text) {
    const struct VocabularySlot *slot = find_slot(vocabulary, text, hash_text(text));
    return slot->hash ? slot->id : NO_TOKEN;
}

void vocabulary_find_bytes(int32_t ids[256], const Vocabulary *vocabulary, bool wanted) {
    for (int byte = 0; byte < 256; byte++) {
        char name[8];
        Span text = {name, g_snprintf(name, sizeof name, "<0x%02X>", byte)};
        ids[byte] = wanted ? vocabulary_find(vocabulary, text) : NO_TOKEN;
    }
}
