// Describes the files of npz_folder.h, whether kvcal or numpy wrote them.
#pragma once

#include "base/error.h"

bool npz_report_has_files(const char *folder);
bool npz_report_print(const char *folder, GError **error);
