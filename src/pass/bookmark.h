// Where a pass stands between two layers, as a draft in the journal.
#pragma once

#include "journal/journal.h"
#include "kernels/ops.h"

typedef struct {
    JournalKey key;
    Device *device;    // NULL if the matrices are on the host
    Matrix carried[2]; // without gaps; the second may have no rows
    int last_step;     // a record of a later one is damaged
} Bookmark;

typedef struct {
    int64_t step;   // from 1 up, or 0 for none
    double seconds; // that the work took to get there
} Place;

// `notes` is whatever else the caller needs to go on.
bool bookmark_save(Bookmark mark, Place place, const Part *notes, size_t note_count, GError **error);

// Fills the matrices and `notes`, which may be NULL, only if it finds a place.
Place bookmark_load(Bookmark mark, GBytes **notes);
