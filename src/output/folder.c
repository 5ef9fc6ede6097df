#include "output/folder.h"

#include <unistd.h>

#include "base/file.h"
#include "base/stored.h"
#include "journal/journal.h"
#include "output/folder_files.h"
#include "output/npz_folder.h"
#include "output/weight_results.h"

const char *const result_files[] = {"summary.json",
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
const size_t result_file_count = G_N_ELEMENTS(result_files);

char *folder_file(const ResultFolder *folder, const char *name) {
    return g_build_filename(folder->path, name, NULL);
}

bool folder_holds(const ResultFolder *folder, const char *name) {
    g_autofree char *path = folder_file(folder, name);
    return g_file_test(path, G_FILE_TEST_EXISTS);
}

char *folder_text(const ResultFolder *folder, const char *name) {
    g_autofree char *path = folder_file(folder, name);
    return file_text_or_empty(path);
}

bool folder_holds_text(const ResultFolder *folder, const char *name, const char *expected) {
    g_autofree char *text = folder_text(folder, name);
    return g_str_equal(text, expected);
}

bool folder_write_note(const ResultFolder *folder, const char *name, const char *text, GError **error) {
    g_autofree char *path = folder_file(folder, name);
    return folder_holds_text(folder, name, text) || file_write(path, text, strlen(text), error);
}

int folder_record_count(const ResultFolder *folder) {
    g_autofree char *path = folder_file(folder, JOURNAL);
    return journal_count(path);
}

void folder_remove_journal(const ResultFolder *folder) {
    g_autofree char *journal = folder_file(folder, JOURNAL);
    journal_clear(journal);
    const char *const notes[] = {JOB_NOTE, DEVICE_NOTE, REFUSED_NOTE, STAGED_NOTE};
    for (size_t i = 0; i < G_N_ELEMENTS(notes); i++) {
        g_autofree char *path = folder_file(folder, notes[i]);
        unlink(path);
    }
    rmdir(journal);
}

void folder_leave(ResultFolder *folder) {
    if (folder->lock && !folder_record_count(folder) && !folder_holds(folder, STAGED_NOTE))
        folder_remove_journal(folder);
    g_clear_pointer(&folder->lock, lock_release);
}

void folder_clear(ResultFolder *folder) {
    folder_leave(folder);
    g_clear_pointer(&folder->path, g_free);
    g_clear_pointer(&folder->job, g_free);
}

void folder_discard(const ResultFolder *folder) {
    if (folder_record_count(folder))
        return;
    for (size_t i = 0; i < result_file_count; i++) {
        g_autofree char *path = folder_partial_path(folder, result_files[i]);
        unlink(path);
    }
}

char *folder_partial_path(const ResultFolder *folder, const char *name) {
    return g_strconcat(folder->path, "/", name, ".partial", NULL);
}

json_t *folder_read_summary(const char *path, GError **error) {
    g_autofree char *file = g_build_filename(path, "summary.json", NULL);
    return stored_json_read(file, error);
}
