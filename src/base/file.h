// Whole files, with errors that name the path.
#pragma once

#include "base/error.h"

// A read-only mapping of a regular file.
GBytes *file_map(const char *path, GError **error);

// Also reads pipes, and refuses more than 1 GiB or `most_mib`. A NUL follows the bytes, and their size omits it.
GBytes *file_read(const char *path, GError **error);
GBytes *file_read_at_most(const char *path, int most_mib, GError **error);

// Empty if the file cannot be read.
char *file_text_or_empty(const char *path);

// On the disk when it returns. After a crash the file may be cut short.
bool file_write(const char *path, const void *content, size_t size, GError **error);

// The same, but the file has either its old content or all of the new, even after a crash.
bool file_replace(const char *path, const void *content, size_t size, GError **error);

bool file_make_folder(const char *path, GError **error);

// Whether the path, or its nearest folder that exists, leads into `folder` once all links are followed.
bool file_lies_in(const char *path, const char *folder);

// Waits until the disk has the names of its files.
void file_sync_folder(const char *path);

// The bytes that this user can still write where `path` lies; infinite if its file system does not say.
double file_system_room(const char *path);

// Truncates. False if the file is shorter than that.
bool file_cut_back(int descriptor, guint64 size);

// Lets the disk work while the program goes on, so that a later fsync has little left to wait for.
void file_start_writeback(int descriptor);
