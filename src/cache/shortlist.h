// The formats of all engines' offered types that a model can have, each once.
#pragma once

#include "cache/arm.h"

enum { SHORTLIST_MAX = 40 };

// What a format stores or rounds. The first two are the sides.
typedef enum { ROLE_QUERIES = SIDE_COUNT, ROLE_COUNT } Role;

typedef struct {
    int count;
    Format formats[SHORTLIST_MAX];
    bool serves[SHORTLIST_MAX][ROLE_COUNT];
} Shortlist;

Shortlist shortlist_of(const ModelConfig *config);

// The format's place, or -1.
int shortlist_find(const Shortlist *list, Format format);
