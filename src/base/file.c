#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(FILE, fclose)

static bool fail_to_read(const char *path, const char *cause, GError **error) {
    return fail_input(error, "cannot read %s: %s", path, cause);
}

static bool check_readable(struct stat *status, const char *path, GError **error) {
    if (stat(path, status) != 0)
        return fail_to_read(path, g_strerror(errno), error);
    return !S_ISDIR(status->st_mode) || fail_to_read(path, "it is a folder", error);
}

GBytes *file_map(const char *path, GError **error) {
    struct stat status;
    if (!check_readable(&status, path, error) ||
        !(S_ISREG(status.st_mode) || fail_to_read(path, "it is a pipe or a device, and must be a file", error)))
        return NULL;
    g_autoptr(GError) cause = NULL;
    g_autoptr(GMappedFile) file = g_mapped_file_new(path, FALSE, &cause);
    if (file)
        return g_mapped_file_get_bytes(file);
    error_set(error, EXIT_BAD_INPUT, "%s", cause->message);
    return NULL;
}

GBytes *file_read_at_most(const char *path, int most_mib, GError **error) {
    struct stat status;
    if (!check_readable(&status, path, error))
        return NULL;
    size_t most = (size_t)most_mib << 20, size = 0, room = status.st_size;
    g_autoptr(FILE) file = fopen(path, "re");
    g_autofree char *content = NULL;
    // It asks for a byte more than it expects, which finds the end and leaves room for the NUL.
    for (; file && room <= most; room = room == most ? most + 1 : MIN(2 * room + BUFSIZ, most)) {
        content = g_realloc(content, room + 1);
        size += fread(content + size, 1, room + 1 - size, file);
        if (ferror(file))
            break;
        if (size <= room) {
            content[size] = '\0';
            return g_bytes_new_take(g_steal_pointer(&content), size);
        }
    }
    if (!file || ferror(file))
        fail_to_read(path, g_strerror(errno), error);
    else
        error_set(error, EXIT_BAD_INPUT, "%s has more than %d MiB, the limit for its kind", path, most_mib);
    return NULL;
}

GBytes *file_read(const char *path, GError **error) {
    return file_read_at_most(path, 1024, error);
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

bool file_lies_in(const char *path, const char *folder) {
    g_autofree char *real = realpath(path, NULL), *parent = g_path_get_dirname(path);
    if (!real)
        return !g_str_equal(parent, path) && file_lies_in(parent, folder);
    g_autofree char *real_folder = realpath(folder, NULL);
    size_t length = real_folder ? strlen(real_folder) : 0;
    return length && strncmp(real, real_folder, length) == 0 && (!real[length] || real[length] == '/' || length == 1);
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
