#include "text/detokenizer.h"

#include "text/pattern.h"
#include "text/tokenizer_file.h"

typedef struct {
    enum { BYTE_LEVEL, BYTE_FALLBACK, FUSE, REPLACE, STRIP } kind;
    Pattern *pattern;
    Span content;
    bool drops_first_marks;
    int start, stop; // the most characters to strip at each end
} Step;

struct Detokenizer {
    Step steps[MAX_STEPS];
    int count;
    const char *separator;
};

static bool add_step(void *stage, json_t *json, const char *type, GError **error) {
    Detokenizer *decoder = stage;
    Step *step = &decoder->steps[decoder->count++];
    if (g_str_equal(type, "ByteLevel")) {
        step->kind = BYTE_LEVEL;
    } else if (g_str_equal(type, "ByteFallback")) {
        step->kind = BYTE_FALLBACK;
    } else if (g_str_equal(type, "Fuse")) {
        step->kind = FUSE;
    } else if (g_str_equal(type, "Metaspace")) {
        Metaspace metaspace;
        if (!metaspace_read(&metaspace, json, error))
            return false;
        *step = (Step){REPLACE, pattern_literal(metaspace.mark, error), SPAN(" "),
                       .drops_first_marks = metaspace.prepend != PREPEND_NEVER};
        return step->pattern != NULL;
    } else if (g_str_equal(type, "Replace")) {
        *step = (Step){REPLACE, .pattern = pattern_read(json, error)};
        return step->pattern &&
               fields_read(json, type, error, "{s:s%}", "content", &step->content.data, &step->content.size);
    } else if (g_str_equal(type, "Strip")) {
        step->kind = STRIP;
        return field_read_character(&step->content, json, "content", error) &&
               fields_read(json, type, error, "{s:i, s:i}", "start", &step->start, "stop", &step->stop);
    } else {
        return fail_input(error, "the decoder %s is not supported", type);
    }
    return true;
}

Detokenizer *detokenizer_read(json_t *root, GError **error) {
    Detokenizer *decoder = g_new0(Detokenizer, 1);
    decoder->separator = json_object_get(root, "decoder") ? "" : " ";
    if (!steps_read(root, "decoder", "decoders", add_step, decoder, error))
        g_clear_pointer(&decoder, detokenizer_free);
    return decoder;
}

void detokenizer_free(Detokenizer *decoder) {
    for (int i = 0; i < decoder->count; i++)
        pattern_free(decoder->steps[i].pattern);
    g_free(decoder);
}

static GString *add_piece(GPtrArray *pieces) {
    GString *piece = g_string_new(NULL);
    g_ptr_array_add(pieces, piece);
    return piece;
}

static GString *join(const GPtrArray *pieces, const char *separator) {
    GString *text = g_string_new(NULL);
    for (guint i = 0; i < pieces->len; i++)
        span_append(g_string_append(text, i ? separator : ""), span_of(pieces->pdata[i]));
    return text;
}

static void read_byte_level(GPtrArray *out, const GPtrArray *pieces) {
    g_autoptr(GString) bytes = g_string_new(NULL);
    for (guint i = 0; i < pieces->len; i++)
        byte_level_read(bytes, span_of(pieces->pdata[i]));
    utf8_append_repaired(add_piece(out), span_of(bytes));
}

// The value of a token such as <0x0A>, or -1.
static int fallback_byte(const GString *token) {
    const char *text = token->str;
    bool is_byte = token->len == 6 && g_str_has_prefix(text, "<0x") && g_ascii_isxdigit(text[3]) &&
                   g_ascii_isxdigit(text[4]) && text[5] == '>';
    return is_byte ? g_ascii_xdigit_value(text[3]) * 16 + g_ascii_xdigit_value(text[4]) : -1;
}

// One bad byte spoils its whole run of byte tokens.
static void read_byte_fallback(GPtrArray *out, const GPtrArray *pieces) {
    g_autoptr(GString) run = g_string_new(NULL);
    for (guint i = 0; i < pieces->len;) {
        g_string_truncate(run, 0);
        for (; i < pieces->len && fallback_byte(pieces->pdata[i]) >= 0; i++)
            g_string_append_c(run, fallback_byte(pieces->pdata[i]));
        if (!run->len)
            span_append(add_piece(out), span_of(pieces->pdata[i++]));
        else if (utf8_is_valid(span_of(run)))
            span_append(add_piece(out), span_of(run));
        else
            for (size_t j = 0; j < run->len; j++)
                g_string_append(add_piece(out), "\uFFFD");
    }
}

static Span strip(const Step *step, Span text) {
    for (int i = 0; i < step->start && span_starts_with(text, step->content); i++)
        text = span_slice(text, step->content.size, text.size);
    for (int i = 0; i < step->stop && text.size && span_starts_with(span_last_character(text), step->content); i++)
        text.size -= step->content.size;
    return text;
}

static void apply_step(GPtrArray *out, const Step *step, Matcher *matcher, const GPtrArray *pieces) {
    switch (step->kind) {
    case BYTE_LEVEL:
        read_byte_level(out, pieces);
        break;
    case BYTE_FALLBACK:
        read_byte_fallback(out, pieces);
        break;
    case FUSE:
        g_ptr_array_add(out, join(pieces, ""));
        break;
    case REPLACE:
        for (guint i = 0; i < pieces->len; i++)
            pattern_replace(add_piece(out), step->pattern, matcher, span_of(pieces->pdata[i]),
                            i == 0 && step->drops_first_marks ? SPAN("") : step->content);
        break;
    case STRIP:
        for (guint i = 0; i < pieces->len; i++)
            span_append(add_piece(out), strip(step, span_of(pieces->pdata[i])));
        break;
    }
}

GString *detokenizer_apply(const Detokenizer *decoder, GPtrArray *tokens) {
    g_autoptr(GPtrArray) pieces = g_ptr_array_ref(tokens);
    g_auto(Matcher) matcher = matcher_make(tokens->len);
    for (int i = 0; i < decoder->count; i++) {
        g_autoptr(GPtrArray) before = pieces;
        pieces = g_ptr_array_new_with_free_func(string_free);
        apply_step(pieces, &decoder->steps[i], &matcher, before);
    }
    return join(pieces, decoder->separator);
}
