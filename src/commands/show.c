#include <stdio.h>

#include "commands/commands.h"
#include "output/folder.h"
#include "output/npz_report.h"
#include "report/report.h"

bool command_show(Options *options, GError **error) {
    g_autofree char *path = g_build_filename(options->folder, "summary.json", NULL);
    bool has_npz = npz_report_has_files(options->folder);
    if (has_npz && !g_file_test(path, G_FILE_TEST_EXISTS))
        return npz_report_print(options->folder, error);
    g_autoptr(json_t) summary = folder_read_summary(options->folder, error);
    if (!summary)
        return false;
    report_print(summary);
    if (has_npz)
        printf("\n");
    return !has_npz || npz_report_print(options->folder, error);
}
