// The table is a 32-bit size, a trie of that many bytes, and the replacements, each ended by NUL. The trie is a double
// array in the layout of darts-clone.
#include "text/character_map.h"

#include <utf8proc.h>

enum { WHOLE_CLUSTER_BYTES = 5 }; // a longer grapheme cluster is replaced a character at a time

struct CharacterMap {
    uint8_t *table;
    size_t unit_count;
    Span replacements;
    bool keeps_ascii[128];
};

// Outside the array, a unit that no byte leads to.
static uint32_t unit_at(const CharacterMap *map, size_t index) {
    uint32_t unit = UINT32_MAX;
    if (index < map->unit_count)
        memcpy(&unit, map->table + (index + 1) * sizeof unit, sizeof unit);
    return GUINT32_FROM_LE(unit);
}

static uint32_t unit_offset(uint32_t unit) {
    return unit >> 10 << (unit & 0x200 ? 8 : 0);
}

// For the shortest key that `text` starts with; NULL if there is none.
static const char *find_replacement(const CharacterMap *map, Span text) {
    size_t index = unit_offset(unit_at(map, 0));
    for (size_t i = 0; i < text.size && text.data[i]; i++) {
        uint8_t byte = text.data[i];
        uint32_t unit = unit_at(map, index ^ byte);
        if ((unit & 0x800000FF) != byte)
            break;
        index ^= byte ^ unit_offset(unit);
        if (unit & 0x100) {
            size_t start = unit_at(map, index) & INT32_MAX;
            bool is_whole = start < map->replacements.size && (map->replacements.data[start] & 0xC0) != 0x80;
            return is_whole ? map->replacements.data + start : NULL;
        }
    }
    return NULL;
}

CharacterMap *character_map_read(const char *base64, GError **error) {
    size_t size;
    g_autofree uint8_t *table = g_base64_decode(base64, &size);
    uint32_t trie_bytes = 0;
    memcpy(&trie_bytes, table, MIN(size, sizeof trie_bytes));
    size_t unit_count = GUINT32_FROM_LE(trie_bytes) / sizeof(uint32_t), start = (unit_count + 1) * sizeof(uint32_t);
    if (size <= start || table[size - 1] || !utf8_is_valid((Span){(char *)table + start, size - start})) {
        error_set(error, EXIT_BAD_INPUT, "malformed Precompiled: its precompiled_charsmap is damaged");
        return NULL;
    }
    CharacterMap *map = g_new0(CharacterMap, 1);
    map->replacements = (Span){(char *)table + start, size - start};
    map->unit_count = unit_count;
    map->table = g_steal_pointer(&table);
    for (size_t code = 0; code < G_N_ELEMENTS(map->keeps_ascii); code++)
        map->keeps_ascii[code] = code >= ' ' && !find_replacement(map, (Span){&(char){code}, 1});
    return map;
}

void character_map_free(CharacterMap *map) {
    g_free(map->table);
    g_free(map);
}

// The marks that Unicode 16 and 17 added and that are short enough to matter; utf8proc 2.8 knows Unicode 15.
static gunichar known_twin(const char *character) {
    gunichar code = g_utf8_get_char(character);
    return code == 0x897 || (code >= 0x1ACF && code <= 0x1ADD) || (code >= 0x1AE0 && code <= 0x1AEB) ? 0x301 : code;
}

static Span first_cluster(Span text) {
    int32_t state = 0;
    const char *last = text.data, *next = g_utf8_next_char(last);
    while (next < text.data + text.size &&
           !utf8proc_grapheme_break_stateful(known_twin(last), known_twin(next), &state)) {
        last = next;
        next = g_utf8_next_char(next);
    }
    return (Span){text.data, next - text.data};
}

static void append_cluster(GString *out, const CharacterMap *map, Matcher *matcher, Span cluster) {
    for (bool whole = cluster.size <= WHOLE_CLUSTER_BYTES; cluster.size && !matcher->failure; whole = false) {
        Span part = whole ? cluster : span_first_character(cluster);
        const char *replacement = find_replacement(map, part);
        if (whole && !replacement)
            continue;
        Span written = replacement ? (Span){replacement, strlen(replacement)} : part;
        if (matcher_allows(matcher, part.size, written.size))
            span_append(out, written);
        cluster = span_slice(cluster, part.size, cluster.size);
    }
}

void character_map_apply(GString *out, const CharacterMap *map, Matcher *matcher, Span text) {
    while (text.size) {
        // ASCII is copied, but for the last of a run, which a mark may follow.
        size_t kept = 0;
        while (kept + 1 < text.size && !((text.data[kept] | text.data[kept + 1]) & 0x80) &&
               map->keeps_ascii[(uint8_t)text.data[kept]])
            kept++;
        span_append(out, span_slice(text, 0, kept));
        Span cluster = first_cluster(span_slice(text, kept, text.size));
        append_cluster(out, map, matcher, cluster);
        text = span_slice(text, kept + cluster.size, text.size);
    }
}
