// A record's file is named by its key. It holds the content, then the content's XXH3 seeded with the key.
#include "journal/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/file.h"
#include "base/log.h"
#include "journal/stop.h"

enum { NAME_DIGITS = 16 };

static struct {
    char *folder;
    double interval, saved_at;
    GArray *drafts;
} journal;

JournalKey journal_root(const char *label) {
    return journal_key(1, label, 0);
}

JournalKey journal_key(JournalKey parent, const char *label, int64_t number) {
    return journal_key_of(journal_key_of(parent, label, strlen(label)), &number, sizeof number);
}

JournalKey journal_key_of(JournalKey parent, const void *content, size_t bytes) {
    return parent ? XXH3_64bits_withSeed(content, bytes, parent) : 0;
}

void journal_open(const char *folder, double interval) {
    journal.folder = g_strdup(folder);
    journal.interval = interval;
    journal.saved_at = clock_seconds();
    journal.drafts = g_array_new(FALSE, FALSE, sizeof(JournalKey));
    stop_watch_signals();
}

static int visit_records(const char *folder, bool removes_torn, bool removes_whole) {
    g_autoptr(GDir) listing = g_dir_open(folder, 0, NULL);
    int count = 0;
    for (const char *name; listing && (name = g_dir_read_name(listing));) {
        if (strspn(name, "0123456789abcdef") != NAME_DIGITS)
            continue;
        g_autofree char *path = g_build_filename(folder, name, NULL);
        bool is_whole = !name[NAME_DIGITS];
        if (is_whole ? removes_whole : removes_torn && g_str_has_prefix(name + NAME_DIGITS, ".new-"))
            unlink(path);
        count += is_whole;
    }
    return count;
}

int journal_count(const char *folder) {
    return visit_records(folder, false, false);
}

void journal_tidy(const char *folder) {
    visit_records(folder, true, false);
}

void journal_clear(const char *folder) {
    visit_records(folder, true, true);
}

static char *path_of(JournalKey key) {
    return journal.folder && key ? g_strdup_printf("%s/%016" G_GINT64_MODIFIER "x", journal.folder, key) : NULL;
}

// Gives an errno, or 0.
static int write_record(int descriptor, JournalKey key, const Part *parts, size_t count) {
    char buffer[1 << 16];
    FILE *file = fdopen(descriptor, "w");
    setvbuf(file, buffer, _IOFBF, sizeof buffer);
    XXH3_state_t state = {0};
    XXH3_64bits_reset_withSeed(&state, key);
    bool written = true;
    for (const Part *part = parts; written && part < parts + count; part++) {
        XXH3_64bits_update(&state, part->data, part->bytes);
        written = !part->bytes || fwrite(part->data, part->bytes, 1, file) == 1;
    }
    uint64_t checksum = XXH3_64bits_digest(&state);
    written =
        written && fwrite(&checksum, sizeof checksum, 1, file) == 1 && fflush(file) == 0 && fdatasync(descriptor) == 0;
    int failure = written ? 0 : errno;
    return fclose(file) == 0 || failure ? failure : errno;
}

// A batch script learns from this file that the run was worth another.
static void mark_progress(void) {
    const char *path = g_getenv("KVCAL_PROGRESS_MARK");
    int descriptor = path ? open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (descriptor >= 0)
        close(descriptor);
}

bool journal_put_parts(JournalKey key, const Part *parts, size_t count, GError **error) {
    g_autofree char *path = path_of(key);
    if (!path)
        return true;
    g_autofree char *temporary = g_strconcat(path, ".new-XXXXXX", NULL);
    int descriptor = g_mkstemp_full(temporary, O_WRONLY | O_CLOEXEC, 0666);
    int failure = descriptor < 0 ? errno : write_record(descriptor, key, parts, count);
    if (!failure && rename(temporary, path) != 0)
        failure = errno;
    if (failure) {
        unlink(temporary);
        return fail_run(error, "cannot save work in %s: %s; once that is mended, the same command resumes the job",
                        journal.folder, g_strerror(failure));
    }
    mark_progress();
    return true;
}

bool journal_put(JournalKey key, const void *data, size_t bytes, GError **error) {
    return journal_put_parts(key, &(Part){data, bytes}, 1, error);
}

GBytes *journal_get(JournalKey key) {
    g_autofree char *path = path_of(key);
    g_autoptr(GBytes) file = path ? file_map(path, NULL) : NULL;
    uint64_t checksum;
    if (!file || g_bytes_get_size(file) < sizeof checksum)
        return NULL;
    const char *content = g_bytes_get_data(file, NULL);
    size_t bytes = g_bytes_get_size(file) - sizeof checksum;
    memcpy(&checksum, content + bytes, sizeof checksum);
    return checksum == XXH3_64bits_withSeed(content, bytes, key) ? g_bytes_new_from_bytes(file, 0, bytes) : NULL;
}

bool journal_read(JournalKey key, void *data, size_t bytes) {
    g_autoptr(GBytes) record = journal_get(key);
    if (!record || g_bytes_get_size(record) != bytes)
        return false;
    if (bytes)
        memcpy(data, g_bytes_get_data(record, NULL), bytes);
    return true;
}

void journal_drop(JournalKey key) {
    g_autofree char *path = path_of(key);
    if (path)
        unlink(path);
}

void journal_note_draft(JournalKey key) {
    if (journal.drafts && key)
        g_array_append_val(journal.drafts, key);
}

bool journal_has_drafts(void) {
    return journal.drafts && journal.drafts->len;
}

void journal_drop_drafts(void) {
    for (; journal_has_drafts(); g_array_set_size(journal.drafts, journal.drafts->len - 1))
        journal_drop(g_array_index(journal.drafts, JournalKey, journal.drafts->len - 1));
}

bool journal_is_due(void) {
    return journal.folder && (stop_is_asked() || clock_seconds() - journal.saved_at >= journal.interval);
}

bool journal_carry_on(GError **error) {
    journal.saved_at = clock_seconds();
    return stop_check(error);
}

bool journal_is_worth(double started) {
    return journal.folder && (stop_is_asked() || clock_seconds() - started >= journal.interval / 4);
}
