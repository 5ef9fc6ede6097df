#include "output/claim.h"

#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "cluster/cluster.h"
#include "journal/journal.h"
#include "output/folder_files.h"
#include "output/publish.h"
#include "output/results_file.h"

static void abandon(void *folder) {
    folder_discard(folder);
    folder_leave(folder);
}

static bool refuse_other_job(const ResultFolder *folder, const char *what, GError **error) {
    return fail_input(error,
                      "%s holds the %s of a job with other options, model or text; choose another --out, or pass "
                      "--force to overwrite it",
                      folder->path, what);
}

static bool judge(ResultFolder *folder, bool force, GError **error) {
    bool ours = folder_holds_text(folder, "job.yaml", folder->job);
    folder->finished = ours && !force && folder_holds(folder, "summary.json");
    if (folder->finished || force)
        return true;
    for (size_t i = 0; !ours && !folder->is_extended && i < result_file_count; i++)
        if (folder_holds(folder, result_files[i]))
            return refuse_other_job(folder, result_files[i], error);
    return folder_holds_text(folder, JOB_NOTE, folder->job) || !folder_record_count(folder) ||
           folder_holds(folder, REFUSED_NOTE) ||
           refuse_other_job(folder, "unfinished work (see " JOURNAL "/job.yaml)", error);
}

// Even with --force a job keeps its own work, or a requeued one would never end.
static bool prepare_journal(const ResultFolder *folder, GError **error) {
    g_autofree char *journal = folder_file(folder, JOURNAL), *refused = folder_file(folder, REFUSED_NOTE);
    unlink(refused);
    if (!folder_holds_text(folder, JOB_NOTE, folder->job))
        folder_remove_journal(folder);
    journal_tidy(journal);
    folder_discard(folder);
    return file_make_folder(journal, error) && folder_write_note(folder, JOB_NOTE, folder->job, error);
}

bool folder_claim(ResultFolder *folder, bool force, GError **error) {
    // Before the lock too, as that leaves a log, and a finished folder may be read-only.
    if (!folder_holds(folder, STAGED_NOTE) && (!judge(folder, force, error) || folder->finished))
        return folder->finished;
    g_autofree char *log_path = folder_file(folder, "run.log");
    folder->lock = file_make_folder(folder->path, error) ? lock_take(folder->path, error) : NULL;
    if (!folder->lock || !log_attach(log_path, error) || !folder_publish(folder, error) || !judge(folder, force, error))
        return false;
    results_file_before_abort(abandon, folder);
    return folder->finished || prepare_journal(folder, error);
}

// Another device rounds in its own way, and a result names one.
static bool check_device(const ResultFolder *folder, const char *device, bool force, GError **error) {
    g_autofree char *earlier = folder_text(folder, DEVICE_NOTE), *journal = folder_file(folder, JOURNAL);
    if (folder_record_count(folder) && !g_str_equal(earlier, device)) {
        if (!force)
            return fail_input(error,
                              "%s holds unfinished work from %s, not %s; resume it there, or pass --force to start "
                              "again",
                              folder->path, earlier, device);
        journal_clear(journal);
    }
    if (folder_record_count(folder))
        log_say("Resuming the unfinished job in %s.", folder->path);
    return folder_write_note(folder, DEVICE_NOTE, device, error);
}

bool folder_resume(const ResultFolder *folder, const char *device, bool force, double save_seconds, GError **error) {
    g_autofree char *journal = folder_file(folder, JOURNAL);
    journal_open(journal, save_seconds);
    if (!cluster_agree(!cluster_leads() || check_device(folder, device, force, error), error))
        return false;
    return cluster_agree(
        g_file_test(journal, G_FILE_TEST_IS_DIR) ||
            fail_input(error, "cannot see %s; put --out on a file system that all nodes share", journal),
        error);
}

void folder_note_refusal(const ResultFolder *folder, const char *message) {
    if (folder->lock)
        folder_write_note(folder, REFUSED_NOTE, message, NULL);
}
