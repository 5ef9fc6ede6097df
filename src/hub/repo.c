#include "hub/repo.h"

#include <string.h>

bool hub_repo_open(HubRepo *repo, const char *name, bool is_dataset) {
    const char *at = strchrnul(name, '@');
    *repo = (HubRepo){.settings = hub_settings_read(),
                      .is_dataset = is_dataset,
                      .id = g_strndup(name, at - name),
                      .revision = g_strdup(*at ? at + 1 : "main")};
    return hub_is_repo_id(repo->id) && hub_is_inner_path(repo->revision);
}

void hub_repo_clear(HubRepo *repo) {
    hub_settings_clear(&repo->settings);
    g_clear_pointer(&repo->id, g_free);
    g_clear_pointer(&repo->revision, g_free);
    g_clear_pointer(&repo->commit, g_free);
    g_clear_pointer(&repo->curl, curl_easy_cleanup);
}
