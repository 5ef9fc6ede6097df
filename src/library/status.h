// From kvcal's errors to the library's.
#pragma once

#include "base/error.h"
#include "include/kvcal.h"

// Unless `done`, keeps the message of `*error` for kvcal_error.
KvcalStatus status_of(bool done, GError **error);

static inline bool check_given(const void *argument, const char *name, GError **error) {
    return argument || fail_input(error, "%s is NULL", name);
}
