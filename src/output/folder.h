// A result folder. Its job.yaml says whose it is, and summary.json, written last, says that it is finished. Until then
// the folder run.journal holds the work so far, with notes of the job and device that it belongs to.
#pragma once

#include "output/lock.h"
#include "output/results.h"

typedef struct {
    char *path;
    char *job;        // the text of job.yaml
    bool finished;    // by an earlier run of the same job
    bool is_extended; // it holds a finished job that is part of this one
    FolderLock *lock; // on rank 0
} ResultFolder;

void folder_clear(ResultFolder *folder);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(ResultFolder, folder_clear)

// Where one of the result's files is written before folder_commit gives it its name.
char *folder_partial_path(const ResultFolder *folder, const char *name);

// Rank 0 only. Removes all such files, unless the journal has work that may go on in them.
void folder_discard(const ResultFolder *folder);

json_t *folder_read_summary(const char *path, GError **error);
