#include "base/words.h"

#include <string.h>

enum { NEAR = 2, WORD_BYTES = sizeof((Guess *)0)->nearest };

GStrv words_split(const char *list) {
    GStrv items = g_regex_split_simple("(?<!\\\\),", list, G_REGEX_RAW, 0);
    for (char **item = items; *item; item++) {
        g_autofree char *escaped = g_strstrip(*item);
        GString *plain = g_string_new(escaped);
        g_string_replace(plain, "\\,", ",", 0);
        *item = g_string_free(plain, FALSE);
    }
    return items;
}

void words_append(GString *list, const char *item) {
    g_autoptr(GString) escaped = g_string_new(item);
    g_string_replace(escaped, ",", "\\,", 0);
    g_string_append_printf(list, "%s%s", list->len ? "," : "", escaped->str);
}

// In lower case, and without what parts it.
static char *letters_of(char *letters, const char *word) {
    char *end = letters;
    for (; *word; word++)
        if (!strchr("_-. ", *word))
            *end++ = g_ascii_tolower(*word);
    *end = '\0';
    return letters;
}

// Letters added, dropped, changed or swapped with a neighbour.
static int edit_distance(const char *a, const char *b) {
    int rows = (int)strlen(a), cols = (int)strlen(b), edits[WORD_BYTES][WORD_BYTES];
    for (int i = 0; i <= rows; i++)
        for (int j = 0; j <= cols; j++) {
            edits[i][j] = i + j;
            if (i == 0 || j == 0)
                continue;
            int changed = edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]);
            edits[i][j] = MIN(MIN(edits[i - 1][j], edits[i][j - 1]) + 1, changed);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                edits[i][j] = MIN(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    return edits[rows][cols];
}

Guess guess_new(const char *typed) {
    // Little is left of a short word after two edits.
    return (Guess){.typed = typed, .distance = MIN(NEAR, (int)(strlen(typed) / 2)) + 1};
}

void guess_consider(Guess *guess, const char *known) {
    if (MAX(strlen(guess->typed), strlen(known)) >= WORD_BYTES || g_str_equal(known, guess->nearest))
        return;
    int distance =
        edit_distance(letters_of((char[WORD_BYTES]){0}, guess->typed), letters_of((char[WORD_BYTES]){0}, known));
    if (distance <= guess->distance)
        g_strlcpy(guess->nearest, distance < guess->distance ? known : "", WORD_BYTES);
    guess->distance = MIN(guess->distance, distance);
}

char *guess_hint(const Guess *guess) {
    return *guess->nearest ? g_strdup_printf(" (did you mean \"%s\"?)", guess->nearest) : g_strdup("");
}
