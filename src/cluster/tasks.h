// A phase of independent tasks. Each rank starts with the task of its own number; rank 0 hands out the rest on demand.
#pragma once

#include "journal/journal.h"

typedef struct {
    const char *name;
    int count;
    size_t result_bytes; // of one task
    bool (*run)(void *result, int task, void *context, GError **error);
    void *context;
} Phase;

// Collective. Gives every rank all results, in task order, to be freed with g_free; or NULL and the same error.
// Each result goes to the journal, where later runs find it. So a task has no other effect, its result holds no
// pointers, and neither the tasks nor the order of phases of one name depend on the number of ranks.
void *tasks_run(const Phase *phase, GError **error);

// The same without the journal, for tasks that cannot promise that and keep records of their own.
void *tasks_run_unsaved(const Phase *phase, GError **error);

// Of the task that tasks_run is running: the parent of the keys of its drafts.
JournalKey tasks_key(void);

// A running task says that it found its result in the journal.
void tasks_report_restored(void);

// A running task may say how far it is, for the progress bar.
void tasks_report(double share_done);
