// Makes a result folder one job's own, to start or to resume in.
#pragma once

#include "output/folder.h"

// Rank 0 only. Unless the job is finished there already, creates and locks the folder and starts run.log.
// Without `force`, refuses a folder that holds work of another job, or results that this one does not extend.
bool folder_claim(ResultFolder *folder, bool force, GError **error);

// Collective. Opens the journal, and without `force` refuses one from another kind of device than rank 0's.
bool folder_resume(const ResultFolder *folder, const char *device, bool force, double save_seconds, GError **error);

// For a job that has met bad input: it can still resume, but a corrected job may now replace its work.
void folder_note_refusal(const ResultFolder *folder, const char *message);
