#include "text/pretokenizer.h"

#include "text/tokenizer_file.h"

// What a split does with its matches.
typedef enum { REMOVED, ISOLATED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } Behavior;
static const char *const behavior_names[] = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext",
                                             "Contiguous"};

// Each of the file's steps becomes up to three of these.
typedef struct {
    enum { SPLIT, MARK_SPACES, SPELL_BYTES } kind;
    Pattern *pattern;
    Behavior behavior;
    int invert;
    Metaspace metaspace;
} Step;

struct Pretokenizer {
    Step steps[3 * MAX_STEPS];
    int count;
};

static void add(Pretokenizer *pretokenizer, Step step) {
    pretokenizer->steps[pretokenizer->count++] = step;
}

static bool add_split(Pretokenizer *pretokenizer, Pattern *pattern, Behavior behavior, bool invert) {
    add(pretokenizer, (Step){SPLIT, .pattern = pattern, .behavior = behavior, .invert = invert});
    return pattern != NULL;
}

static bool add_byte_level(Pretokenizer *pretokenizer, json_t *json, GError **error) {
    Span gpt2_words = SPAN("'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+");
    int prefix, use_regex = true;
    if (!fields_read(json, "ByteLevel", error, "{s:b, s?b}", "add_prefix_space", &prefix, "use_regex", &use_regex))
        return false;
    if (prefix)
        add(pretokenizer, (Step){MARK_SPACES, .metaspace = {.mark = SPAN(" "), .prepend = PREPEND_ALWAYS}});
    if (use_regex && !add_split(pretokenizer, pattern_regex(gpt2_words, error), ISOLATED, false))
        return false;
    add(pretokenizer, (Step){.kind = SPELL_BYTES});
    return true;
}

static bool add_step(void *stage, json_t *json, const char *type, GError **error) {
    if (g_str_equal(type, "ByteLevel"))
        return add_byte_level(stage, json, error);
    if (g_str_equal(type, "Metaspace")) {
        Metaspace metaspace;
        if (!metaspace_read(&metaspace, json, error))
            return false;
        add(stage, (Step){MARK_SPACES, .metaspace = metaspace});
        return !metaspace.split || add_split(stage, pattern_literal(metaspace.mark, error), MERGED_WITH_NEXT, false);
    }
    if (g_str_equal(type, "Split")) {
        const char *name;
        int invert;
        if (!fields_read(json, type, error, "{s:s, s:b}", "behavior", &name, "invert", &invert))
            return false;
        for (Behavior behavior = 0; behavior < G_N_ELEMENTS(behavior_names); behavior++)
            if (g_str_equal(name, behavior_names[behavior]))
                return add_split(stage, pattern_read(json, error), behavior, invert);
        return fail_input(error, "the Split behavior %s is not supported", name);
    }
    if (g_str_equal(type, "Digits")) {
        Span digit = SPAN("[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"); // this step knows Unicode 17
        int individual;
        return fields_read(json, type, error, "{s:b}", "individual_digits", &individual) &&
               add_split(stage, pattern_regex(digit, error), individual ? ISOLATED : CONTIGUOUS, false);
    }
    if (g_str_equal(type, "WhitespaceSplit"))
        return add_split(stage, pattern_regex(SPAN("\\s+"), error), REMOVED, false);
    return fail_input(error, "the pre-tokenizer %s is not supported", type);
}

Pretokenizer *pretokenizer_read(json_t *root, GError **error) {
    Pretokenizer *pretokenizer = g_new0(Pretokenizer, 1);
    if (!steps_read(root, "pre_tokenizer", "pretokenizers", add_step, pretokenizer, error))
        g_clear_pointer(&pretokenizer, pretokenizer_free);
    return pretokenizer;
}

void pretokenizer_free(Pretokenizer *pretokenizer) {
    for (int i = 0; i < pretokenizer->count; i++)
        pattern_free(pretokenizer->steps[i].pattern);
    g_free(pretokenizer);
}

// Each piece goes through all the later steps before the next is cut, so no list of words is ever held.
typedef struct {
    const Pretokenizer *pretokenizer;
    Matcher *matcher;
    WordSink *sink;
    void *context;
    GString **rewritten; // [steps]
} Flow;

static void run_from(const Flow *flow, int index, Span text, bool leads);

// A split step partway through its text, which is a row of matches and the gaps between them.
typedef struct {
    const Flow *flow;
    int index;
    Span text;
    bool leads;
    size_t start, end; // the piece that may still grow
    bool ends_in_match;
} Splitter;

static void pass_piece(Splitter *splitter) {
    run_from(splitter->flow, splitter->index + 1, span_slice(splitter->text, splitter->start, splitter->end),
             splitter->leads && splitter->start == 0);
    splitter->start = splitter->end;
}

static void take_part(Splitter *splitter, size_t end, bool is_match) {
    const Step *step = &splitter->flow->pretokenizer->steps[splitter->index];
    is_match ^= step->invert;
    bool joins = is_match == splitter->ends_in_match
                     ? step->behavior == CONTIGUOUS
                     : step->behavior == (is_match ? MERGED_WITH_PREVIOUS : MERGED_WITH_NEXT);
    if (!joins)
        pass_piece(splitter);
    if (is_match && step->behavior == REMOVED)
        splitter->start = end;
    splitter->end = end;
    splitter->ends_in_match = is_match;
}

static void split(Splitter splitter, const Pattern *pattern) {
    for (Match match = {0}; pattern_next(pattern, splitter.flow->matcher, splitter.text, &match);) {
        if (match.start > splitter.end)
            take_part(&splitter, match.start, false);
        take_part(&splitter, match.end, true);
    }
    if (splitter.text.size > splitter.end)
        take_part(&splitter, splitter.text.size, false);
    pass_piece(&splitter);
}

static void mark_spaces(GString *out, const Metaspace *metaspace, Span text, bool leads) {
    bool prepends = metaspace->prepend == PREPEND_ALWAYS || (metaspace->prepend == PREPEND_FIRST && leads);
    if (prepends && text.data[0] != ' ' && !span_starts_with(text, metaspace->mark))
        span_append(out, metaspace->mark);
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] == ' ')
            span_append(out, metaspace->mark);
        else
            g_string_append_c(out, text.data[i]);
}

static void run_from(const Flow *flow, int index, Span text, bool leads) {
    if (!text.size || flow->matcher->failure)
        return;
    if (index == flow->pretokenizer->count) {
        flow->sink(flow->context, text);
        return;
    }
    const Step *step = &flow->pretokenizer->steps[index];
    if (step->kind == SPLIT) {
        split((Splitter){.flow = flow, .index = index, .text = text, .leads = leads}, step->pattern);
        return;
    }
    GString *out = g_string_truncate(flow->rewritten[index], 0);
    if (step->kind == MARK_SPACES)
        mark_spaces(out, &step->metaspace, text, leads);
    else
        byte_level_spell(out, text);
    if (matcher_allows(flow->matcher, text.size, out->len))
        run_from(flow, index + 1, span_of(out), leads);
}

void pretokenizer_split(const Pretokenizer *pretokenizer, Matcher *matcher, Span text, bool leads, WordSink *sink,
                        void *context) {
    g_autoptr(GPtrArray) rewritten = g_ptr_array_new_with_free_func(string_free);
    for (int i = 0; i < pretokenizer->count; i++)
        g_ptr_array_add(rewritten, g_string_new(NULL));
    run_from(&(Flow){pretokenizer, matcher, sink, context, (GString **)rewritten->pdata}, 0, text, leads);
}
