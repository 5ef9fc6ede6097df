// The file is a protocol buffer. The fields' numbers and defaults are those of sentencepiece_model.proto.
#include "text/other_files.h"

#include <math.h>

#include "text/tokenizer_settings.h"

#define CURE "; save a tokenizer.json with transformers, and give it to --tokenizer"

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_TYPE = 3, TRAINER_SPACE_ENDS_WORDS = 24, TRAINER_BYTE_FALLBACK = 35 };
enum { NORMALIZER_MAP = 2, NORMALIZER_ADDS_PREFIX = 3, NORMALIZER_TRIMS = 4, NORMALIZER_MARKS_SPACES = 5 };
enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED };
enum { UNIGRAM = 1, BPE };

typedef struct {
    uint64_t number, value;
    Span bytes; // any bytes
} Field;

static bool take_varint(Span *message, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && message->size; shift += 7) {
        uint8_t byte = message->data[0];
        *message = span_slice(*message, 1, message->size);
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

static bool take_field(Span *message, Field *field) {
    uint64_t tag;
    if (!take_varint(message, &tag))
        return false;
    int wire = tag & 7;
    *field = (Field){.number = tag >> 3, .bytes = SPAN("")};
    if (wire == WIRE_VARINT)
        return take_varint(message, &field->value);
    uint64_t size = wire == WIRE_64_BITS ? 8 : wire == WIRE_32_BITS ? 4 : UINT64_MAX;
    if ((wire == WIRE_BYTES && !take_varint(message, &size)) || size > message->size)
        return false;
    field->bytes = span_slice(*message, 0, size);
    *message = span_slice(*message, size, message->size);
    return true;
}

// The last one with that number.
static Field find_field(Span message, uint64_t number, uint64_t fallback) {
    Field found = {number, fallback, SPAN("")};
    for (Field field; take_field(&message, &field);)
        if (field.number == number)
            found = field;
    return found;
}

typedef struct {
    float score;
    int32_t id;
} Scored;

static int compare_scores(const void *left, const void *right) {
    float first = ((const Scored *)left)->score, second = ((const Scored *)right)->score;
    return (first < second) - (first > second);
}

// The best score merges first, and equal scores share a rank.
static bool derive_merges(TokenizerFile *file, GArray *scored, GError **error) {
    g_array_sort(scored, compare_scores);
    const Scored *pieces = (const Scored *)scored->data;
    g_autofree uint32_t *ranks = g_new0(uint32_t, file->entries->len);
    for (guint i = 0; i < scored->len; i++)
        ranks[pieces[i].id] = i && pieces[i].score == pieces[i - 1].score ? ranks[pieces[i - 1].id] : i + 1;
    return merges_derive(file, ranks, error);
}

static bool add_piece(TokenizerFile *file, GArray *scored, Span piece, GError **error) {
    VocabularyEntry entry = {find_field(piece, PIECE_TEXT, 0).bytes, file->entries->len};
    uint64_t type = find_field(piece, PIECE_TYPE, NORMAL).value;
    Span score = find_field(piece, PIECE_SCORE, 0).bytes;
    if (!entry.text.size || !utf8_is_valid(entry.text) || entry.id == MAX_ID)
        return fail_input(error, "piece %d of the SentencePiece model is damaged", entry.id);
    if (type == UNUSED)
        return fail_input(error, "a SentencePiece model with unused pieces is not supported" CURE);
    g_array_append_val(file->entries, entry);
    Scored ranked = {.id = entry.id};
    memcpy(&ranked.score, score.data, MIN(score.size, sizeof ranked.score));
    if (isnan(ranked.score))
        return fail_input(error, "piece %d of the SentencePiece model has no score", entry.id);
    if (type == NORMAL)
        g_array_append_val(scored, ranked);
    if (type == UNKNOWN)
        json_object_set_new(json_object_get(file->root, "model"), "unk_token",
                            json_stringn(entry.text.data, entry.text.size));
    if (type == UNKNOWN || type == CONTROL || type == USER_DEFINED) {
        g_autoptr(json_t) flags = json_pack("{sb}", "special", type != USER_DEFINED);
        added_token_append(file, entry.text, entry.id, flags);
    }
    return true;
}

static bool read_stages(TokenizerFile *file, Span model, json_t *settings, GError **error) {
    Span trainer = find_field(model, MODEL_TRAINER, 0).bytes, normalizer = find_field(model, MODEL_NORMALIZER, 0).bytes;
    if (!trainer.size || !normalizer.size)
        return fail_input(error, "it is truncated, or not a SentencePiece model" CURE);
    if (find_field(trainer, TRAINER_TYPE, UNIGRAM).value != BPE)
        return fail_input(error, "a SentencePiece model that is not BPE is not supported" CURE);
    if (find_field(normalizer, NORMALIZER_MAP, 0).bytes.size || find_field(normalizer, NORMALIZER_TRIMS, true).value ||
        !find_field(normalizer, NORMALIZER_MARKS_SPACES, true).value ||
        find_field(trainer, TRAINER_SPACE_ENDS_WORDS, false).value)
        return fail_input(error, "a SentencePiece model that rewrites its text is not supported" CURE);
    bool prefix = find_field(normalizer, NORMALIZER_ADDS_PREFIX, true).value &&
                  !json_is_false(json_object_get(settings, "add_prefix_space"));
    json_t *marking = json_pack("[{ss ss} {ss s{ss} ss}]", "type", "Prepend", "prepend", prefix ? "▁" : "", "type",
                                "Replace", "pattern", "String", " ", "content", "▁");
    json_t *decoding = json_pack("[{ss s{ss} ss} {ss} {ss} {ss ss si si}]", "type", "Replace", "pattern", "String", "▁",
                                 "content", " ", "type", "ByteFallback", "type", "Fuse", "type", "Strip", "content",
                                 " ", "start", prefix, "stop", 0);
    json_object_update_new(
        file->root, json_pack("{s{sb sb} s{ss so} s{ss so}}", "model", "fuse_unk", true, "byte_fallback",
                              find_field(trainer, TRAINER_BYTE_FALLBACK, false).value != 0, "normalizer", "type",
                              "Sequence", "normalizers", marking, "decoder", "type", "Sequence", "decoders", decoding));
    return true;
}

static bool read_added_tokens(TokenizerFile *file, json_t *settings, GError **error) {
    const char *key;
    json_t *token;
    json_object_foreach(json_object_get(settings, "added_tokens_decoder"), key, token) {
        guint64 id;
        const char *text = json_member_text(token, "content", NULL);
        if (!text || !g_ascii_string_to_unsigned(key, 10, 0, MAX_ID - 1, &id, NULL))
            return fail_input(error, "the added_tokens_decoder of the tokenizer_config.json beside it is malformed");
        added_token_append(file, (Span){text, strlen(text)}, (int32_t)id, token);
    }
    return true;
}

// Puts the added token that `key` names next in the template.
static bool add_end(json_t *template, const TokenizerFile *file, json_t *settings, const char *key,
                    const char *fallback, GError **error) {
    const char *text = tokenizer_settings_token(settings, key, fallback);
    json_t *added = json_object_get(file->root, "added_tokens");
    for (size_t i = json_array_size(added); i--;) {
        json_t *token = json_array_get(added, i);
        if (g_str_equal(json_member_text(token, "content", ""), text)) {
            json_array_append_new(json_object_get(template, "single"), json_pack("{s{ss}}", "SpecialToken", "id", key));
            json_object_set_new(json_object_get(template, "special_tokens"), key,
                                json_pack("{s[O]}", "ids", json_object_get(token, FIXED_ID)));
            return true;
        }
    }
    return fail_input(error, "it has no %s %s; name one in a tokenizer_config.json beside it", key, text);
}

// With the defaults of transformers' LlamaTokenizer.
static bool read_template(TokenizerFile *file, json_t *settings, GError **error) {
    json_t *template = json_pack("{ss s[] s{}}", "type", "TemplateProcessing", "single", "special_tokens");
    json_object_set_new(file->root, "post_processor", template);
    if (!json_is_false(json_object_get(settings, "add_bos_token")) &&
        !add_end(template, file, settings, "bos_token", "<s>", error))
        return false;
    json_array_append_new(json_object_get(template, "single"), json_pack("{s{ss}}", "Sequence", "id", "A"));
    return !json_is_true(json_object_get(settings, "add_eos_token")) ||
           add_end(template, file, settings, "eos_token", "</s>", error);
}

bool sentencepiece_read(TokenizerFile *file, json_t *settings, GError **error) {
    Span model = {g_bytes_get_data(file->bytes, NULL), g_bytes_get_size(file->bytes)};
    if (!read_stages(file, model, settings, error))
        return false;
    file->entries = g_array_new(false, false, sizeof(VocabularyEntry));
    g_autoptr(GArray) scored = g_array_new(false, false, sizeof(Scored));
    for (Field field; model.size;) {
        if (!take_field(&model, &field))
            return fail_input(error, "the SentencePiece model is damaged or truncated");
        if (field.number == MODEL_PIECE && !add_piece(file, scored, field.bytes, error))
            return false;
    }
    return read_added_tokens(file, settings, error) && read_template(file, settings, error) &&
           derive_merges(file, scored, error);
}
