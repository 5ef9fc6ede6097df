#include "report/worst_tokens.h"

#include <string.h>

#include "report/scores.h"

enum { WORST = 5, TOKENS_BEFORE = 18, TOKENS_AFTER = 6, LETTER_BYTES = 4 };

static const char BROKEN[] = "\uFFFD"; // what a part of a letter decodes to

typedef struct {
    const Tokenizer *tokenizer;
    const int32_t *ids;
    int64_t first, end;
} Excerpt;

static char *decode(Excerpt excerpt, int64_t end) {
    if (excerpt.tokenizer)
        return g_string_free(tokenizer_decode(excerpt.tokenizer, excerpt.ids + excerpt.first, end - excerpt.first),
                             FALSE);
    GString *text = g_string_new(NULL);
    for (int64_t i = excerpt.first; i < end; i++)
        g_string_append_printf(text, " %d", excerpt.ids[i]);
    return g_string_free(text, FALSE);
}

// Both ends move together, as SentencePiece gives up on a whole run of bytes if one end of it is cut.
static Excerpt between_letters(Excerpt excerpt, int64_t token) {
    for (int shift = 0; shift < LETTER_BYTES * LETTER_BYTES; shift++) {
        Excerpt moved = excerpt;
        moved.first = MAX(excerpt.first - shift / LETTER_BYTES, 0);
        moved.end = MAX(excerpt.end - shift % LETTER_BYTES, token + 1);
        g_autofree char *text = decode(moved, moved.end);
        if (!g_str_has_prefix(text, BROKEN) && !g_str_has_suffix(text, BROKEN))
            return moved;
    }
    return excerpt;
}

// The bytes of `whole` before a token. From within a letter, it moves by `step` to the letter's edge.
static size_t cut_at(Excerpt excerpt, const char *whole, int64_t token, int step) {
    for (; token > excerpt.first && token < excerpt.end; token += step) {
        g_autofree char *start = decode(excerpt, token);
        if (g_str_has_prefix(whole, start) && !g_str_has_suffix(start, BROKEN))
            return strlen(start);
    }
    return token <= excerpt.first ? 0 : strlen(whole);
}

static void write_piece(Page *page, const char *text, size_t bytes) {
    g_autoptr(GString) piece = g_string_new_len(text, (gssize)bytes);
    g_string_replace(piece, "\n", "↵", 0);
    page_write(page, piece->str);
}

static void add_excerpt(Page *page, const Tokenizer *tokenizer, const int32_t *ids, int64_t length, int64_t token) {
    Excerpt excerpt = between_letters(
        (Excerpt){tokenizer, ids, MAX(token - TOKENS_BEFORE, 0), MIN(token + 1 + TOKENS_AFTER, length)}, token);
    g_autofree char *whole = decode(excerpt, excerpt.end);
    size_t start = cut_at(excerpt, whole, token, -1), end = cut_at(excerpt, whole, token + 1, 1);
    end = MAX(start, end);
    write_piece(page, whole, start);
    page_markup(page, "<mark>");
    write_piece(page, whole + start, end - start);
    page_markup(page, "</mark>");
    write_piece(page, whole + end, strlen(whole + end));
}

// Gives how many there are, highest first.
static int find_worst(int64_t worst[WORST], const float *kl, int64_t count) {
    int found = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!(kl[i] > (found < WORST ? 0 : kl[worst[WORST - 1]])))
            continue;
        int place = found < WORST ? found++ : WORST - 1;
        for (; place > 0 && kl[worst[place - 1]] < kl[i]; place--)
            worst[place] = worst[place - 1];
        worst[place] = i;
    }
    return found;
}

static void add_arm(Page *page, const Scores *scores, int arm, const char *text, const Tokenizer *tokenizer,
                    bool is_open) {
    const float *kl = scores->kl + arm * scores->spans * scores->scored;
    int64_t worst[WORST];
    int count = find_worst(worst, kl, scores->spans * scores->scored);
    g_autofree char *title = g_strdup_printf("%s, measured on %sspans of %" G_GINT64_FORMAT " tokens",
                                             scores_arm_name(scores, arm), text, scores->length);
    page_fold(page, title, is_open);
    page_markup(page, "<div class=wide><table class=figures><tr><th>KL, nats<th>span<th>position<th class=prose>%s",
                tokenizer ? "text" : "token ids, as there is no tokenizer");
    for (int i = 0; i < count; i++) {
        int64_t span = worst[i] / scores->scored, position = scores->context + worst[i] % scores->scored;
        page_markup(page, "\n<tr><td>%.3g<td>%" G_GINT64_FORMAT "<td>%" G_GINT64_FORMAT "<td class=prose>",
                    kl[worst[i]], span, position);
        add_excerpt(page, tokenizer, scores->tokens + span * scores->length, scores->length, position + 1);
    }
    page_markup(page, "</table></div>");
    page_end_fold(page);
}

void page_worst_tokens(Page *page, const Results *results, const Tokenizer *tokenizer) {
    static const char *const groups[][2] = {{"", ""}, {"/long", ""}, {"/recall", "recall "}};
    if (scores_find(results, "").arms < 2)
        return;
    page_heading(page, "The worst tokens");
    page_introduce(page, "Where each arm is furthest from ref. The marked token is the one that was to be predicted.");
    for (size_t group = 0; group < G_N_ELEMENTS(groups); group++) {
        Scores scores = scores_find(results, groups[group][0]);
        for (int arm = 1; arm < scores.arms; arm++)
            add_arm(page, &scores, arm, groups[group][1], tokenizer, group == 0 && arm <= 2);
    }
}
