#include "text/pattern.h"

#include <time.h>

#include "text/oniguruma.h"
#include "text/tokenizer_file.h"

enum { MAX_PATTERN_BYTES = 8192, MAX_GROWTH = 32, FREE_GROWTH_BYTES = 4 << 20, SEARCHES_A_CLOCK_READING = 128 };
enum { GREW_TOO_MUCH = 1, TOOK_TOO_LONG };

static Pattern *compile(Span expression, uint32_t options, const char *shown, GError **error) {
    int code;
    size_t offset;
    Pattern *pattern =
        pcre2_compile((PCRE2_SPTR)expression.data, expression.size, options | PCRE2_UTF, &code, &offset, NULL);
    if (pattern) {
        pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE); // where this fails, `search` interprets
    } else {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(code, cause, sizeof cause);
        error_set(error, EXIT_BAD_INPUT, "the pattern '%s' is not supported: %s", shown, cause);
    }
    return pattern;
}

Pattern *pattern_literal(Span text, GError **error) {
    g_autofree char *shown = g_strndup(text.data, text.size);
    return compile(text, PCRE2_LITERAL, shown, error);
}

Pattern *pattern_regex(Span oniguruma, GError **error) {
    g_autoptr(GString) expression = oniguruma_translate(oniguruma, error);
    g_autofree char *shown = g_strndup(oniguruma.data, oniguruma.size);
    return expression ? compile(span_of(expression), PCRE2_MULTILINE, shown, error) : NULL;
}

Pattern *pattern_read(json_t *step, GError **error) {
    bool is_regex = json_object_get(json_object_get(step, "pattern"), "Regex") != NULL;
    Span text;
    if (!fields_read(step, "pattern", error, "{s:{s:s%}}", "pattern", is_regex ? "Regex" : "String", &text.data,
                     &text.size) ||
        !(text.size <= MAX_PATTERN_BYTES || fail_input(error, "a pattern has more than %d bytes", MAX_PATTERN_BYTES)))
        return NULL;
    return is_regex ? pattern_regex(text, error) : pattern_literal(text, error);
}

void pattern_free(Pattern *pattern) {
    pcre2_code_free(pattern);
}

Matcher matcher_make(size_t text_size) {
    Matcher matcher = {pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL),
                       .room = FREE_GROWTH_BYTES + MAX_GROWTH * text_size, .seconds = 5 + 2e-5 * (double)text_size};
    // Enough steps to back out of a word as long as the text, but not for an exponential search.
    uint32_t steps = MIN(10000000 + 32 * text_size, UINT32_MAX);
    pcre2_set_match_limit(matcher.limits, steps);
    pcre2_set_depth_limit(matcher.limits, steps);
    pcre2_set_heap_limit(matcher.limits, (256 << 10) + text_size / 4); // KiB
    return matcher;
}

void matcher_clear(Matcher *matcher) {
    g_clear_pointer(&matcher->data, pcre2_match_data_free);
    g_clear_pointer(&matcher->limits, pcre2_match_context_free);
}

bool matcher_check(const Matcher *matcher, GError **error) {
    if (!matcher->failure)
        return true;
    if (matcher->failure == GREW_TOO_MUCH)
        return fail_input(error, "its steps make the text more than %d times as long", MAX_GROWTH);
    PCRE2_UCHAR cause[128] = "it takes too long";
    if (matcher->failure != TOOK_TOO_LONG)
        pcre2_get_error_message(matcher->failure, cause, sizeof cause);
    return fail_input(error, "a regular expression gave up on this text: %s", cause);
}

bool matcher_allows(Matcher *matcher, size_t before, size_t after) {
    size_t growth = after - MIN(before, after);
    if (growth <= matcher->room)
        matcher->room -= growth;
    else if (!matcher->failure)
        matcher->failure = GREW_TOO_MUCH;
    return !matcher->failure;
}

// PCRE2 counts steps anew for each search, so a pattern can stay just under that limit at every character.
static void check_clock(Matcher *matcher) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    double now = (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
    if (matcher->deadline == 0)
        matcher->deadline = now + matcher->seconds;
    else if (now > matcher->deadline)
        matcher->failure = TOOK_TOO_LONG;
}

static bool search(const Pattern *pattern, Matcher *matcher, Span text, size_t from) {
    if (!matcher->failure && ++matcher->searches % SEARCHES_A_CLOCK_READING == 0)
        check_clock(matcher);
    if (matcher->failure)
        return false;
    PCRE2_SPTR subject = (PCRE2_SPTR)text.data;
    int status = pcre2_jit_match(pattern, subject, text.size, from, 0, matcher->data, matcher->limits);
    // The interpreter needs no compiled code, and backtracks on the heap.
    if (status == PCRE2_ERROR_JIT_BADOPTION || status == PCRE2_ERROR_JIT_STACKLIMIT)
        status = pcre2_match(pattern, subject, text.size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, matcher->data,
                             matcher->limits);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH)
        matcher->failure = status;
    return status >= 0;
}

bool pattern_next(const Pattern *pattern, Matcher *matcher, Span text, Match *match) {
    const size_t *bounds = pcre2_get_ovector_pointer(matcher->data);
    if (match->end == text.size || !search(pattern, matcher, text, match->end))
        return false;
    // An empty match directly after another match does not count.
    if (match->found && bounds[1] == match->end &&
        !search(pattern, matcher, text, g_utf8_next_char(text.data + match->end) - text.data))
        return false;
    *match = (Match){bounds[0], bounds[1], true};
    return true;
}

void pattern_replace(GString *out, const Pattern *pattern, Matcher *matcher, Span text, Span replacement) {
    size_t done = 0;
    for (Match match = {0}; pattern_next(pattern, matcher, text, &match); done = match.end) {
        span_append(out, span_slice(text, done, match.start));
        if (matcher_allows(matcher, match.end - match.start, replacement.size))
            span_append(out, replacement);
    }
    span_append(out, span_slice(text, done, text.size));
}
