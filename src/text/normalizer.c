#include "text/normalizer.h"

#include "text/character_map.h"
#include "text/tokenizer_file.h"

typedef struct {
    enum { UNICODE_FORM, PREPEND, REPLACE, STRIP, PRECOMPILED } kind;
    bool compose, compatibility;
    Span content;
    Pattern *pattern;
    CharacterMap *map;
    int left, right;
} Step;

struct Normalizer {
    Step steps[MAX_STEPS];
    int count;
};

static bool add_step(void *stage, json_t *json, const char *type, GError **error) {
    Normalizer *normalizer = stage;
    Step *step = &normalizer->steps[normalizer->count++];
    if (g_strv_contains((const char *const[]){"NFC", "NFD", "NFKC", "NFKD", NULL}, type)) {
        *step = (Step){UNICODE_FORM, .compose = g_str_has_suffix(type, "C"), .compatibility = type[2] == 'K'};
        return true;
    }
    if (g_str_equal(type, "Prepend")) {
        step->kind = PREPEND;
        return fields_read(json, type, error, "{s:s%}", "prepend", &step->content.data, &step->content.size);
    }
    if (g_str_equal(type, "Replace")) {
        *step = (Step){REPLACE, .pattern = pattern_read(json, error)};
        return step->pattern &&
               fields_read(json, type, error, "{s:s%}", "content", &step->content.data, &step->content.size);
    }
    if (g_str_equal(type, "Strip")) {
        step->kind = STRIP;
        return fields_read(json, type, error, "{s:b, s:b}", "strip_left", &step->left, "strip_right", &step->right);
    }
    if (g_str_equal(type, "Precompiled")) {
        *step =
            (Step){PRECOMPILED, .map = character_map_read(json_member_text(json, "precompiled_charsmap", ""), error)};
        return step->map != NULL;
    }
    return fail_input(error, "the normalizer %s is not supported", type);
}

Normalizer *normalizer_read(json_t *root, GError **error) {
    Normalizer *normalizer = g_new0(Normalizer, 1);
    if (!steps_read(root, "normalizer", "normalizers", add_step, normalizer, error))
        g_clear_pointer(&normalizer, normalizer_free);
    return normalizer;
}

void normalizer_free(Normalizer *normalizer) {
    for (int i = 0; i < normalizer->count; i++) {
        pattern_free(normalizer->steps[i].pattern);
        g_clear_pointer(&normalizer->steps[i].map, character_map_free);
    }
    g_free(normalizer);
}

// A replacement counts as coming from the last character that it replaces.
static bool replaces_start(const Step *step, Matcher *matcher, Span text) {
    Match match = {0};
    return pattern_next(step->pattern, matcher, text, &match) && match.start == 0 &&
           match.end > (step->content.size ? span_first_character(text).size : 0);
}

static void apply_step(GString *out, const Step *step, Matcher *matcher, Span text, bool *leads) {
    switch (step->kind) {
    case UNICODE_FORM:
        unicode_append_normalized(out, text, step->compose, step->compatibility);
        matcher_allows(matcher, text.size, out->len);
        break;
    case PREPEND:
        if (matcher_allows(matcher, 0, step->content.size))
            span_append(out, step->content);
        span_append(out, text);
        break;
    case REPLACE:
        *leads = *leads && !replaces_start(step, matcher, text);
        pattern_replace(out, step->pattern, matcher, text, step->content);
        break;
    case PRECOMPILED:
        character_map_apply(out, step->map, matcher, text);
        break;
    case STRIP:
        text.size -= step->right ? span_trailing_space(text) : 0;
        size_t start = step->left ? span_leading_space(text) : 0;
        *leads = *leads && start == 0;
        span_append(out, span_slice(text, start, text.size));
        break;
    }
}

GString *normalizer_apply(const Normalizer *normalizer, Matcher *matcher, Span text, bool *leads) {
    GString *result = g_string_new_len(text.data, text.size);
    for (int i = 0; i < normalizer->count && result->len && !matcher->failure; i++) {
        g_autoptr(GString) before = result;
        result = g_string_sized_new(before->len);
        apply_step(result, &normalizer->steps[i], matcher, span_of(before), leads);
    }
    return result;
}
