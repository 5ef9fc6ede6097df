// The files of a result folder, for claim.c and publish.c.
#pragma once

#include "output/folder.h"

#define REPORT "report.html"
#define JOURNAL "run.journal"
#define JOB_NOTE JOURNAL "/job.yaml"
#define DEVICE_NOTE JOURNAL "/device"
#define REFUSED_NOTE JOURNAL "/refused"
#define STAGED_NOTE JOURNAL "/staged" // lists the files that are complete under their partial names

// All that any command writes, with summary.json first.
extern const char *const result_files[];
extern const size_t result_file_count;

char *folder_file(const ResultFolder *folder, const char *name);
bool folder_holds(const ResultFolder *folder, const char *name);

// An absent file counts as empty.
char *folder_text(const ResultFolder *folder, const char *name);
bool folder_holds_text(const ResultFolder *folder, const char *name, const char *expected);
bool folder_write_note(const ResultFolder *folder, const char *name, const char *text, GError **error);

int folder_record_count(const ResultFolder *folder);
void folder_remove_journal(const ResultFolder *folder);

// Releases the lock, and removes a journal that holds no work.
void folder_leave(ResultFolder *folder);
