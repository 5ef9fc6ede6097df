// Keeps two jobs out of one folder. A dead job's lock does not block its successor.
#pragma once

#include "base/error.h"

typedef struct FolderLock FolderLock;

// The folder exists. May wait some seconds to see whether a job on another host is alive.
FolderLock *lock_take(const char *folder, GError **error);
void lock_release(FolderLock *lock);
