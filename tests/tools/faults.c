// Preloaded into kvcal-mpi, it stops the process at a chosen moment. Every record and result file ends with a rename.
//   FAULT_AFTER    the renames that a process may do
//   FAULT_SIGNAL   what it then sends itself; with 0 it waits for a signal, and with -1 for ever
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

int rename(const char *from, const char *to) { // NOLINT(readability-inconsistent-declaration-parameter-name)
    static atomic_long count;
    int outcome = renameat(AT_FDCWD, from, AT_FDCWD, to);
    if (outcome != 0 || ++count != setting("FAULT_AFTER"))
        return outcome;
    if (setting("FAULT_SIGNAL") > 0)
        raise((int)setting("FAULT_SIGNAL"));
    else
        while (pause(), setting("FAULT_SIGNAL") < 0)
            ;
    return outcome;
}
