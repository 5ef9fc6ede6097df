#include "journal/stop.h"

#include <signal.h>
#include <stdatomic.h>

static atomic_int received;

static void note(int number) {
    received = number;
}

void stop_watch_signals(void) {
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART}, inherited;
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL); // mpirun sends it twice
    action.sa_flags |= SA_RESETHAND;
    // A shell hides Ctrl-C from its background jobs.
    if (sigaction(SIGINT, NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
        sigaction(SIGINT, &action, NULL);
    // A file size limit is then an error of the write, like a full disk.
    signal(SIGXFSZ, SIG_IGN);
}

bool stop_is_asked(void) {
    return received != 0;
}

bool stop_check(GError **error) {
    int number = received;
    if (number)
        error_set(error, EXIT_STOPPED, "stopped by %s; the same command resumes the job",
                  number == SIGINT    ? "SIGINT"
                  : number == SIGTERM ? "SIGTERM"
                                      : "SIGUSR1");
    return !number;
}
