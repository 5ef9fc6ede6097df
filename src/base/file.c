#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static bool check_readable(const char *path, GError **error) {
    struct stat status;
    if (stat(path, &status) != 0)
        return fail_input(error, "cannot read %s: %s", path, g_strerror(errno));
    return !S_ISDIR(status.st_mode) || fail_input(error, "cannot read %s: it is a folder", path);
}

GBytes *file_map(const char *path, GError **error) {
    if (!check_readable(path, error))
        return NULL;
    g_autoptr(GError) cause = NULL;
    g_autoptr(GMappedFile) file = g_mapped_file_new(path, FALSE, &cause);
    if (file)
        return g_mapped_file_get_bytes(file);
    error_set(error, EXIT_BAD_INPUT, "%s", cause->message);
    return NULL;
}

GBytes *file_read(const char *path, GError **error) {
    if (!check_readable(path, error))
        return NULL;
    g_autoptr(GError) cause = NULL;
    char *content;
    size_t size;
    if (g_file_get_contents(path, &content, &size, &cause))
        return g_bytes_new_take(content, size);
    error_set(error, EXIT_BAD_INPUT, "%s", cause->message);
    return NULL;
}

char *file_text_or_empty(const char *path) {
    char *text;
    return g_file_get_contents(path, &text, NULL, NULL) ? text : g_strdup("");
}

static bool set_contents(const char *path, const void *content, size_t size, GFileSetContentsFlags flags,
                         GError **error) {
    g_autoptr(GError) cause = NULL;
    return g_file_set_contents_full(path, content, (gssize)size, flags | G_FILE_SET_CONTENTS_DURABLE, 0666, &cause) ||
           fail_run(error, "%s", cause->message);
}

bool file_write(const char *path, const void *content, size_t size, GError **error) {
    return set_contents(path, content, size, G_FILE_SET_CONTENTS_NONE, error);
}

bool file_replace(const char *path, const void *content, size_t size, GError **error) {
    return set_contents(path, content, size, G_FILE_SET_CONTENTS_CONSISTENT, error);
}

bool file_make_folder(const char *path, GError **error) {
    return g_mkdir_with_parents(path, 0777) == 0 ||
           fail_input(error, "cannot create the folder %s: %s", path, g_strerror(errno));
}

void file_sync_folder(const char *path) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    fsync(descriptor);
    close(descriptor);
}

double file_system_room(const char *path) {
    struct statvfs disk;
    return statvfs(path, &disk) == 0 && disk.f_blocks ? (double)disk.f_bavail * (double)disk.f_frsize : INFINITY;
}

bool file_cut_back(int descriptor, guint64 size) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && (guint64)status.st_size >= size &&
           ftruncate(descriptor, (off_t)size) == 0;
}

void file_start_writeback(int descriptor) {
    sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
}
