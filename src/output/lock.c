// flock on run.log settles it on one host. Cluster file systems may have no locks, or only locks within a host, so the
// holder also keeps a counter rising in a file. Watching that needs no two clocks to agree.
#include "output/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "cluster/cluster.h"

// In tenths of a second. A killed job's process may take a moment to go.
enum { TICK_US = 100000, BEAT_TICKS = 10, SILENT_TICKS = 80, DYING_TICKS = 10 };

struct FolderLock {
    char *path, *holder; // the file's first line: the host, then the process
    int log_descriptor;
    GThread *heart;
    GAsyncQueue *release;
};

// Empty if there is none. Opened anew each time, which makes NFS fetch it.
static char *read_pulse(const FolderLock *lock) {
    return file_text_or_empty(lock->path);
}

// In place, which a full disk allows.
static bool write_pulse(const FolderLock *lock, int flags, unsigned beat) {
    g_autofree char *text = g_strdup_printf("%s%010u\n", lock->holder, beat);
    int descriptor = open(lock->path, O_WRONLY | O_CLOEXEC | flags, 0666);
    if (descriptor < 0)
        return false;
    bool written = write(descriptor, text, strlen(text)) >= 0;
    return close(descriptor) == 0 && written;
}

static void *keep_beating(void *context) {
    const FolderLock *lock = context;
    for (unsigned beat = 1; !g_async_queue_timeout_pop(lock->release, (guint64)BEAT_TICKS * TICK_US); beat++) {
        g_autofree char *pulse = read_pulse(lock);
        if (*pulse && !g_str_has_prefix(pulse, lock->holder))
            cluster_abort("another job took over the result folder while this one was suspended");
        write_pulse(lock, 0, beat);
    }
    return NULL;
}

// Gives an errno, or 0.
static int take_flock(int descriptor) {
    for (int ticks = 0; flock(descriptor, LOCK_EX | LOCK_NB) != 0; ticks++) {
        if (errno != EWOULDBLOCK || ticks == DYING_TICKS)
            return errno;
        g_usleep(TICK_US);
    }
    return 0;
}

static bool holder_is_alive(const FolderLock *lock, bool has_flock) {
    g_autofree char *first = read_pulse(lock);
    size_t host_length = strcspn(lock->holder, " ") + 1;
    if (!*first || (has_flock && strncmp(first, lock->holder, host_length) == 0))
        return false;
    log_say("Checking whether the job that locked the folder is still running.");
    for (int ticks = 0; ticks < SILENT_TICKS; ticks++) {
        g_usleep(TICK_US);
        g_autofree char *pulse = read_pulse(lock);
        if (!g_str_equal(pulse, first))
            return *pulse;
    }
    return false;
}

static bool acquire(FolderLock *lock, const char *folder, GError **error) {
    g_autofree char *log_path = g_build_filename(folder, "run.log", NULL);
    lock->log_descriptor = open(log_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (lock->log_descriptor < 0)
        return fail_input(error, "cannot write in %s: %s", folder, g_strerror(errno));
    int failure = take_flock(lock->log_descriptor);
    bool is_left = g_file_test(lock->path, G_FILE_TEST_EXISTS);
    bool is_busy = failure == EWOULDBLOCK || (is_left && holder_is_alive(lock, !failure));
    if (!is_busy && is_left)
        unlink(lock->path);
    if (!is_busy && write_pulse(lock, O_CREAT | O_EXCL, 0))
        return true;
    return is_busy || errno == EEXIST
               ? fail_input(error, "another job is writing to %s; wait for it, or choose another --out", folder)
               : fail_run(error, "cannot write %s: %s", lock->path, g_strerror(errno));
}

FolderLock *lock_take(const char *folder, GError **error) {
    FolderLock *lock = g_new(FolderLock, 1);
    *lock = (FolderLock){.path = g_build_filename(folder, "run.lock", NULL),
                         .holder = g_strdup_printf("%s %d %08x\n", g_get_host_name(), (int)getpid(), g_random_int()),
                         .release = g_async_queue_new()};
    if (!acquire(lock, folder, error)) {
        lock_release(lock);
        return NULL;
    }
    lock->heart = g_thread_new("lock", keep_beating, lock);
    return lock;
}

void lock_release(FolderLock *lock) {
    if (!lock)
        return;
    if (lock->heart) {
        g_async_queue_push(lock->release, lock);
        g_thread_join(lock->heart);
        unlink(lock->path);
    }
    if (lock->log_descriptor >= 0)
        close(lock->log_descriptor);
    g_async_queue_unref(lock->release);
    g_free(lock->holder);
    g_free(lock->path);
    g_free(lock);
}
