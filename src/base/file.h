// Whole files, with errors that name the path.
#pragma once

#include "base/error.h"

// A read-only mapping of a regular file.
GBytes *file_map(const char *path, GError **error);

// Also reads pipes. The bytes are followed by a NUL that their size does not count.
GBytes *file_read(const char *path, GError **error);

// Empty if the file cannot be read.
char *file_text_or_empty(const char *path);

// On the disk when it returns. After a crash the file may be cut short.
bool file_write(const char *path, const void *content, size_t size, GError **error);

// The same, but the file has either its old content or all of the new, even after a crash.
bool file_replace(const char *path, const void *content, size_t size, GError **error);

bool file_make_folder(const char *path, GError **error);

// Waits until the disk has the names of its files.
void file_sync_folder(const char *path);

// The bytes that this user can still write where `path` lies; infinite if its file system does not say.
double file_system_room(const char *path);

// Truncates. False if the file is shorter than that.
bool file_cut_back(int descriptor, guint64 size);

// Lets the disk work while the program goes on, so that a later fsync has little left to wait for.
void file_start_writeback(int descriptor);
