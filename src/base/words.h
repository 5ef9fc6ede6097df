// Words as users type them: lists with commas, and near misses.
#pragma once

#include <glib.h>

// The items between commas, without the spaces around them. Within an item, "\," stands for a comma.
GStrv words_split(const char *list);

// Adds an item so that words_split gives it back.
void words_append(GString *list, const char *item);

// Finds the one known word that is nearest to what was typed. A tie names none.
typedef struct {
    const char *typed;
    char nearest[64];
    int distance;
} Guess;

Guess guess_new(const char *typed);
void guess_consider(Guess *guess, const char *known);

// ` (did you mean "WORD"?)`, or an empty text.
char *guess_hint(const Guess *guess);
