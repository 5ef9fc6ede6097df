// A signal asks the job to stop at the next point where its work can be saved.
#pragma once

#include "base/error.h"

// From now on SIGUSR1, SIGTERM and SIGINT only ask. A second SIGINT ends the process at once.
void stop_watch_signals(void);

bool stop_is_asked(void);

// Fails with EXIT_STOPPED if it is.
bool stop_check(GError **error);
