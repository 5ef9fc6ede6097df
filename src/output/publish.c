#include "output/publish.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/stored.h"
#include "cluster/cluster.h"
#include "output/folder_files.h"
#include "output/results_file.h"

// It has nothing that the other files lack.
static void do_without_report(const ResultFolder *folder, const char *reason) {
    log_say("The results are complete, but there is no " REPORT ": %s", reason);
    g_autofree char *path = folder_partial_path(folder, REPORT);
    unlink(path);
}

// summary.json goes first and comes last.
bool folder_publish(const ResultFolder *folder, GError **error) {
    g_autofree char *note = folder_text(folder, STAGED_NOTE), *note_path = folder_file(folder, STAGED_NOTE);
    if (!g_str_has_suffix(note, "summary.json")) {
        unlink(note_path);
        return true;
    }
    g_auto(GStrv) staged = g_strsplit(note, "\n", -1);
    for (size_t i = 0; i < result_file_count; i++) {
        g_autofree char *from = folder_partial_path(folder, result_files[i]),
                        *to = folder_file(folder, result_files[i]);
        if (g_file_test(from, G_FILE_TEST_EXISTS) || !g_strv_contains((const char *const *)staged, result_files[i]))
            unlink(to);
    }
    for (size_t i = result_file_count; i-- > 0;) {
        g_autofree char *from = folder_partial_path(folder, result_files[i]),
                        *to = folder_file(folder, result_files[i]);
        if (!g_strv_contains((const char *const *)staged, result_files[i]) || rename(from, to) == 0 || errno == ENOENT)
            continue;
        if (!g_str_equal(result_files[i], REPORT))
            return fail_run(error, "cannot write %s: %s", to, g_strerror(errno));
        do_without_report(folder, g_strerror(errno));
    }
    file_sync_folder(folder->path);
    folder_remove_journal(folder);
    return true;
}

// summary.json is named last, so a note that a crash cut short is known.
static bool note_staged(const ResultFolder *folder, GError **error) {
    g_autoptr(GString) note = g_string_new(NULL);
    for (size_t i = result_file_count; i-- > 0;) {
        g_autofree char *path = folder_partial_path(folder, result_files[i]);
        if (g_file_test(path, G_FILE_TEST_IS_REGULAR))
            g_string_append_printf(note, "%s%s", result_files[i], i ? "\n" : "");
    }
    return folder_write_note(folder, STAGED_NOTE, note->str, error);
}

static bool stage(const ResultFolder *folder, const char *name, const void *content, size_t size, GError **error) {
    g_autofree char *path = folder_partial_path(folder, name);
    return file_write(path, content, size, error);
}

static bool stage_files(const ResultFolder *folder, const Results *results, const char *summary, GError **error) {
    GHashTableIter files;
    void *name, *content;
    for (g_hash_table_iter_init(&files, results->files); g_hash_table_iter_next(&files, &name, &content);)
        if (!stage(folder, name, g_bytes_get_data(content, NULL), g_bytes_get_size(content), error))
            return false;
    return stage(folder, "job.yaml", folder->job, strlen(folder->job), error) &&
           stage(folder, "summary.json", summary, strlen(summary), error);
}

// After the others, so that it never takes their room on the disk.
static bool stage_last(const ResultFolder *folder, const GString *report, GError **error) {
    g_autoptr(GError) cause = NULL;
    if (stage(folder, REPORT, report->str, report->len, &cause) && note_staged(folder, &cause))
        return true;
    do_without_report(folder, cause->message);
    return note_staged(folder, error);
}

bool folder_commit(const ResultFolder *folder, const Results *results, const GString *report, GError **error) {
    g_autofree char *path = folder_partial_path(folder, "results.h5"), *summary = json_file_text(results->summary);
    cluster_share_text(&summary); // its time and device are rank 0's
    bool done = cluster_agree(!cluster_leads() || stage_files(folder, results, summary, error), error);
    if (done) {
        g_autoptr(json_t) attributes =
            json_pack("{si ss ss}", "format_version", FORMAT_VERSION, "job", folder->job, "summary", summary);
        results_file_write(path, results, attributes);
        done = cluster_agree(!cluster_leads() ||
                                 (results_file_verify(path, results, error) && stage_last(folder, report, error)),
                             error);
    }
    if (!done && cluster_leads())
        folder_discard(folder);
    return done && cluster_agree(!cluster_leads() || folder_publish(folder, error), error);
}
