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

// Rank 0 only. Unless the job is finished there already, creates and locks the folder and starts run.log.
// Without `force`, refuses a folder that holds work of another job, or results that this one does not extend.
bool folder_claim(ResultFolder *folder, bool force, GError **error);

// Collective. Opens the journal, and without `force` refuses one from another kind of device than rank 0's.
bool folder_resume(const ResultFolder *folder, const char *device, bool force, double save_seconds, GError **error);

// For a job that has met bad input: it can still resume, but a corrected job may now replace its work.
void folder_note_refusal(const ResultFolder *folder, const char *message);

// Where one of the result's files is written before folder_commit gives it its name.
char *folder_partial_path(const ResultFolder *folder, const char *name);

// Rank 0 only. Removes all such files, unless the journal has work that may go on in them.
void folder_discard(const ResultFolder *folder);

// Collective. Earlier results stay until the new results.h5 has been read back. `report` is report.html, on rank 0;
// failing to write that one is only a warning.
bool folder_commit(const ResultFolder *folder, const Results *results, const GString *report, GError **error);

json_t *folder_read_summary(const char *path, GError **error);
