// One revision of a repository: what the cache, the hub's protocol and the downloads all work on.
#pragma once

#include <curl/curl.h>

#include "hub/names.h"
#include "hub/settings.h"

typedef struct {
    HubSettings settings;
    bool is_dataset;
    char *id;       // OWNER/NAME
    char *revision; // as the user wrote it
    char *commit;   // the revision's, once known
    CURL *curl;     // made by the first request, and kept for its connections
} HubRepo;

// `name` is OWNER/NAME[@REVISION]. False if it has another form.
bool hub_repo_open(HubRepo *repo, const char *name, bool is_dataset);
void hub_repo_clear(HubRepo *repo);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(HubRepo, hub_repo_clear)
