// The work of an unfinished job, as one checksummed file a record. A key says what a record holds and never who made
// it, so any rank of a later run can use it. A record that is missing or damaged is simply computed again.
// Until journal_open, nothing is found and nothing is kept. Threads may put and get at the same time.
#pragma once

#include <stdint.h>

#include "base/error.h"

// 0 is for work that is never kept, and so are all keys made from it.
typedef uint64_t JournalKey;

JournalKey journal_root(const char *label);
JournalKey journal_key(JournalKey parent, const char *label, int64_t number);
JournalKey journal_key_of(JournalKey parent, const void *content, size_t bytes);

// `folder` exists. Long work is saved every `interval` seconds.
void journal_open(const char *folder, double interval);

int journal_count(const char *folder);

// For the holder of the folder's lock: remove what killed writers left, or all records. Other files stay.
void journal_tidy(const char *folder);
void journal_clear(const char *folder);

typedef struct {
    const void *data;
    size_t bytes;
} Part;

// On the disk when they return. The key has either its old content or all of the new, even after a crash.
bool journal_put(JournalKey key, const void *data, size_t bytes, GError **error);
bool journal_put_parts(JournalKey key, const Part *parts, size_t count, GError **error);

// NULL if there is no sound record.
GBytes *journal_get(JournalKey key);

// False, and `data` untouched, unless there is a sound record of that size.
bool journal_read(JournalKey key, void *data, size_t bytes);

void journal_drop(JournalKey key);

// A draft is a record of half-done work, which is dropped once this rank has put the result. For one thread only.
void journal_note_draft(JournalKey key);
bool journal_has_drafts(void);
void journal_drop_drafts(void);

// Whether long work should save itself now, and call journal_carry_on. That fails if the job is asked to stop.
bool journal_is_due(void);
bool journal_carry_on(GError **error);

// For bulky work that is about to become impossible to save: whether it has taken too long to be left to chance.
bool journal_is_worth(double started);
