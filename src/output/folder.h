// A result folder. Its job.yaml says whose it is, and summary.json, written last, says that it is finished.
#pragma once

#include "output/results.h"

typedef struct {
    char *path;
    char *job;        // the text of job.yaml
    bool finished;    // by an earlier run of the same job
    bool is_extended; // it holds a finished job that is part of this one
} ResultFolder;

void folder_clear(ResultFolder *folder);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(ResultFolder, folder_clear)

// Rank 0 only. Unless the job is finished there already, creates and locks the folder and starts run.log.
// Without `force`, refuses a folder that holds files of another job that this one does not extend.
bool folder_claim(ResultFolder *folder, bool force, GError **error);

// Where one of the result's files is written before folder_commit gives it its name.
char *folder_partial_path(const ResultFolder *folder, const char *name);

// Rank 0 only. Removes all such files.
void folder_discard(const ResultFolder *folder);

// Collective. Earlier results stay until the new results.h5 has been read back.
bool folder_commit(const ResultFolder *folder, const Results *results, GError **error);

json_t *folder_read_summary(const char *path, GError **error);
