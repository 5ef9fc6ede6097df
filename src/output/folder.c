#include "output/folder.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/stored.h"
#include "cluster/cluster.h"
#include "journal/journal.h"
#include "output/npz_folder.h"
#include "output/results_file.h"
#include "output/weight_results.h"

#define REPORT "report.html"

static const char *const result_files[] = {"summary.json",
                                           REPORT,
                                           "results.h5",
                                           "results.jsonl",
                                           "plan.json",
                                           "plan.safetensors",
                                           "job.yaml",
                                           "sensitivity_map.json",
                                           "bit_allocation.json",
                                           "dictionaries.safetensors",
                                           "size.json",
                                           TOKENS_NPZ,
                                           ATTENTION_NPZ,
                                           ROUTER_NPZ,
                                           NPZ_METADATA,
                                           WEIGHT_FILES};

#define JOURNAL "run.journal"
static const char JOB_NOTE[] = JOURNAL "/job.yaml", DEVICE_NOTE[] = JOURNAL "/device";
static const char REFUSED_NOTE[] = JOURNAL "/refused";
// Lists the files that are complete under their partial names.
static const char STAGED_NOTE[] = JOURNAL "/staged";

static char *path_in(const ResultFolder *folder, const char *name) {
    return g_build_filename(folder->path, name, NULL);
}

static bool holds(const ResultFolder *folder, const char *name) {
    g_autofree char *path = path_in(folder, name);
    return g_file_test(path, G_FILE_TEST_EXISTS);
}

// Empty if the file is absent.
static char *read_text(const ResultFolder *folder, const char *name) {
    g_autofree char *path = path_in(folder, name);
    return file_text_or_empty(path);
}

static bool holds_text(const ResultFolder *folder, const char *name, const char *expected) {
    g_autofree char *text = read_text(folder, name);
    return g_str_equal(text, expected);
}

static bool write_note(const ResultFolder *folder, const char *name, const char *text, GError **error) {
    g_autofree char *path = path_in(folder, name);
    return holds_text(folder, name, text) || file_write(path, text, strlen(text), error);
}

static int record_count(const ResultFolder *folder) {
    g_autofree char *path = path_in(folder, JOURNAL);
    return journal_count(path);
}

static void remove_journal(const ResultFolder *folder) {
    g_autofree char *journal = path_in(folder, JOURNAL);
    journal_clear(journal);
    const char *const notes[] = {JOB_NOTE, DEVICE_NOTE, REFUSED_NOTE, STAGED_NOTE};
    for (size_t i = 0; i < G_N_ELEMENTS(notes); i++) {
        g_autofree char *path = path_in(folder, notes[i]);
        unlink(path);
    }
    rmdir(journal);
}

static void leave(ResultFolder *folder) {
    if (folder->lock && !record_count(folder) && !holds(folder, STAGED_NOTE))
        remove_journal(folder);
    g_clear_pointer(&folder->lock, lock_release);
}

void folder_clear(ResultFolder *folder) {
    leave(folder);
    g_clear_pointer(&folder->path, g_free);
    g_clear_pointer(&folder->job, g_free);
}

void folder_discard(const ResultFolder *folder) {
    if (record_count(folder))
        return;
    for (size_t i = 0; i < G_N_ELEMENTS(result_files); i++) {
        g_autofree char *path = folder_partial_path(folder, result_files[i]);
        unlink(path);
    }
}

static void abandon(void *folder) {
    folder_discard(folder);
    leave(folder);
}

// It has nothing that the other files lack.
static void do_without_report(const ResultFolder *folder, const char *reason) {
    log_say("The results are complete, but there is no " REPORT ": %s", reason);
    g_autofree char *path = folder_partial_path(folder, REPORT);
    unlink(path);
}

// Gives the staged files their names, and can be repeated after a crash. summary.json goes first and comes last.
static bool publish(const ResultFolder *folder, GError **error) {
    g_autofree char *note = read_text(folder, STAGED_NOTE), *note_path = path_in(folder, STAGED_NOTE);
    if (!g_str_has_suffix(note, "summary.json")) {
        unlink(note_path);
        return true;
    }
    g_auto(GStrv) staged = g_strsplit(note, "\n", -1);
    for (size_t i = 0; i < G_N_ELEMENTS(result_files); i++) {
        g_autofree char *from = folder_partial_path(folder, result_files[i]), *to = path_in(folder, result_files[i]);
        if (g_file_test(from, G_FILE_TEST_EXISTS) || !g_strv_contains((const char *const *)staged, result_files[i]))
            unlink(to);
    }
    for (size_t i = G_N_ELEMENTS(result_files); i-- > 0;) {
        g_autofree char *from = folder_partial_path(folder, result_files[i]), *to = path_in(folder, result_files[i]);
        if (!g_strv_contains((const char *const *)staged, result_files[i]) || rename(from, to) == 0 || errno == ENOENT)
            continue;
        if (!g_str_equal(result_files[i], REPORT))
            return fail_run(error, "cannot write %s: %s", to, g_strerror(errno));
        do_without_report(folder, g_strerror(errno));
    }
    file_sync_folder(folder->path);
    remove_journal(folder);
    return true;
}

// summary.json is named last, so a note that a crash cut short is known.
static bool note_staged(const ResultFolder *folder, GError **error) {
    g_autoptr(GString) note = g_string_new(NULL);
    for (size_t i = G_N_ELEMENTS(result_files); i-- > 0;) {
        g_autofree char *path = folder_partial_path(folder, result_files[i]);
        if (g_file_test(path, G_FILE_TEST_IS_REGULAR))
            g_string_append_printf(note, "%s%s", result_files[i], i ? "\n" : "");
    }
    return write_note(folder, STAGED_NOTE, note->str, error);
}

static bool refuse_other_job(const ResultFolder *folder, const char *what, GError **error) {
    return fail_input(error,
                      "%s holds the %s of a job with other options, model or text; choose another --out, or pass "
                      "--force to overwrite it",
                      folder->path, what);
}

static bool judge(ResultFolder *folder, bool force, GError **error) {
    bool ours = holds_text(folder, "job.yaml", folder->job);
    folder->finished = ours && !force && holds(folder, "summary.json");
    if (folder->finished || force)
        return true;
    for (size_t i = 0; !ours && !folder->is_extended && i < G_N_ELEMENTS(result_files); i++)
        if (holds(folder, result_files[i]))
            return refuse_other_job(folder, result_files[i], error);
    return holds_text(folder, JOB_NOTE, folder->job) || !record_count(folder) || holds(folder, REFUSED_NOTE) ||
           refuse_other_job(folder, "unfinished work (see " JOURNAL "/job.yaml)", error);
}

// Even with --force a job keeps its own work, or a requeued one would never end.
static bool prepare_journal(const ResultFolder *folder, GError **error) {
    g_autofree char *journal = path_in(folder, JOURNAL), *refused = path_in(folder, REFUSED_NOTE);
    unlink(refused);
    if (!holds_text(folder, JOB_NOTE, folder->job))
        remove_journal(folder);
    journal_tidy(journal);
    folder_discard(folder);
    return file_make_folder(journal, error) && write_note(folder, JOB_NOTE, folder->job, error);
}

bool folder_claim(ResultFolder *folder, bool force, GError **error) {
    // Before the lock too, as that leaves a log, and a finished folder may be read-only.
    if (!holds(folder, STAGED_NOTE) && (!judge(folder, force, error) || folder->finished))
        return folder->finished;
    g_autofree char *log_path = path_in(folder, "run.log");
    folder->lock = file_make_folder(folder->path, error) ? lock_take(folder->path, error) : NULL;
    if (!folder->lock || !log_attach(log_path, error) || !publish(folder, error) || !judge(folder, force, error))
        return false;
    results_file_before_abort(abandon, folder);
    return folder->finished || prepare_journal(folder, error);
}

// Another device rounds in its own way, and a result names one.
static bool check_device(const ResultFolder *folder, const char *device, bool force, GError **error) {
    g_autofree char *earlier = read_text(folder, DEVICE_NOTE), *journal = path_in(folder, JOURNAL);
    if (record_count(folder) && !g_str_equal(earlier, device)) {
        if (!force)
            return fail_input(error,
                              "%s holds unfinished work from %s, not %s; resume it there, or pass --force to start "
                              "again",
                              folder->path, earlier, device);
        journal_clear(journal);
    }
    if (record_count(folder))
        log_say("Resuming the unfinished job in %s.", folder->path);
    return write_note(folder, DEVICE_NOTE, device, error);
}

bool folder_resume(const ResultFolder *folder, const char *device, bool force, double save_seconds, GError **error) {
    g_autofree char *journal = path_in(folder, JOURNAL);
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
        write_note(folder, REFUSED_NOTE, message, NULL);
}

char *folder_partial_path(const ResultFolder *folder, const char *name) {
    return g_strconcat(folder->path, "/", name, ".partial", NULL);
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
    return done && cluster_agree(!cluster_leads() || publish(folder, error), error);
}

json_t *folder_read_summary(const char *path, GError **error) {
    g_autofree char *file = g_build_filename(path, "summary.json", NULL);
    return stored_json_read(file, error);
}
