// Replaces a folder's results as a whole: all files are staged under partial names, then renamed.
#pragma once

#include "output/folder.h"
#include "output/results.h"

// Collective. Earlier results stay until the new results.h5 has been read back. `report` is report.html, on rank 0;
// failing to write that one is only a warning.
bool folder_commit(const ResultFolder *folder, const Results *results, const GString *report, GError **error);

// Rank 0 only. Gives any staged files their names, and can be repeated after a crash.
bool folder_publish(const ResultFolder *folder, GError **error);
