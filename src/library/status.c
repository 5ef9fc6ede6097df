#include "library/status.h"

static GPrivate last_message = G_PRIVATE_INIT(g_free);

KvcalStatus status_of(bool done, GError **error) {
    if (done)
        return KVCAL_OK;
    g_private_replace(&last_message, g_strdup((*error)->message));
    return (*error)->code == EXIT_BAD_INPUT ? KVCAL_BAD_INPUT : KVCAL_FAILED;
}

const char *kvcal_error(void) {
    const char *message = g_private_get(&last_message);
    return message ? message : "";
}

const char *kvcal_version(void) {
    return KVCAL_VERSION;
}
