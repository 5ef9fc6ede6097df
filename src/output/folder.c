#include "output/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/stored.h"
#include "cluster/cluster.h"
#include "output/npz_folder.h"
#include "output/results_file.h"

static const char *const result_files[] = {"summary.json",
                                           "results.h5",
                                           "results.jsonl",
                                           "plan.json",
                                           "plan.safetensors",
                                           "job.yaml",
                                           "sensitivity_map.json",
                                           "bit_allocation.json",
                                           "dictionaries.safetensors",
                                           TOKENS_NPZ,
                                           ATTENTION_NPZ,
                                           ROUTER_NPZ,
                                           NPZ_METADATA};

void folder_clear(ResultFolder *folder) {
    g_clear_pointer(&folder->path, g_free);
    g_clear_pointer(&folder->job, g_free);
}

static bool holds(const ResultFolder *folder, const char *name) {
    g_autofree char *path = g_build_filename(folder->path, name, NULL);
    return g_file_test(path, G_FILE_TEST_EXISTS);
}

static bool holds_this_job(const ResultFolder *folder) {
    g_autofree char *path = g_build_filename(folder->path, "job.yaml", NULL), *job = NULL;
    return g_file_get_contents(path, &job, NULL, NULL) && g_str_equal(job, folder->job);
}

// The lock lasts as long as the process, so a dead job leaves none. Some file systems have no locks.
static bool lock_and_log(const ResultFolder *folder, GError **error) {
    g_autofree char *path = g_build_filename(folder->path, "run.log", NULL);
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_input(error, "cannot write in %s: %s", folder->path, g_strerror(errno));
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail_input(error, "another job is writing to %s; wait for it, or choose another --out", folder->path);
    return log_attach(path, error);
}

static void remove_files(const ResultFolder *folder, const char *suffix) {
    for (size_t i = 0; i < G_N_ELEMENTS(result_files); i++) {
        g_autofree char *path = g_strconcat(folder->path, "/", result_files[i], suffix, NULL);
        unlink(path);
    }
}

void folder_discard(const ResultFolder *folder) {
    remove_files(folder, ".partial");
}

static void discard(const void *folder) {
    folder_discard(folder);
}

bool folder_claim(ResultFolder *folder, bool force, GError **error) {
    bool ours = holds_this_job(folder);
    folder->finished = ours && !force && holds(folder, "summary.json");
    if (folder->finished)
        return true;
    for (size_t i = 0; !ours && !force && !folder->is_extended && i < G_N_ELEMENTS(result_files); i++)
        if (holds(folder, result_files[i]))
            return fail_input(error,
                              "%s holds the %s of a job with other options, model or text; choose another --out, or "
                              "pass --force to overwrite it",
                              folder->path, result_files[i]);
    if (!file_make_folder(folder->path, error) || !lock_and_log(folder, error))
        return false;
    folder_discard(folder);
    results_file_before_abort(discard, folder);
    return true;
}

char *folder_partial_path(const ResultFolder *folder, const char *name) {
    return g_strconcat(folder->path, "/", name, ".partial", NULL);
}

static bool stage(const ResultFolder *folder, const char *name, const void *content, size_t size, GError **error) {
    g_autofree char *path = folder_partial_path(folder, name);
    return file_replace(path, content, size, error);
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

// summary.json is the first to go and the last to come.
static bool publish(const ResultFolder *folder, GError **error) {
    remove_files(folder, "");
    for (size_t i = G_N_ELEMENTS(result_files); i-- > 0;) {
        g_autofree char *from = folder_partial_path(folder, result_files[i]);
        g_autofree char *to = g_build_filename(folder->path, result_files[i], NULL);
        if (rename(from, to) != 0 && errno != ENOENT)
            return fail_run(error, "cannot write %s: %s", to, g_strerror(errno));
    }
    return true;
}

bool folder_commit(const ResultFolder *folder, const Results *results, GError **error) {
    g_autofree char *path = folder_partial_path(folder, "results.h5"), *summary = json_file_text(results->summary);
    cluster_share_text(&summary); // its time and device are rank 0's
    bool done = cluster_agree(!cluster_leads() || stage_files(folder, results, summary, error), error);
    if (done) {
        g_autoptr(json_t) attributes =
            json_pack("{si ss ss}", "format_version", FORMAT_VERSION, "job", folder->job, "summary", summary);
        results_file_write(path, results, attributes);
        done = cluster_agree(!cluster_leads() || (results_file_verify(path, results, error) && publish(folder, error)),
                             error);
    }
    if (!done && cluster_leads())
        folder_discard(folder);
    return done;
}

json_t *folder_read_summary(const char *path, GError **error) {
    g_autofree char *file = g_build_filename(path, "summary.json", NULL);
    return stored_json_read(file, error);
}
