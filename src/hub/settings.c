#include "hub/settings.h"

#include <string.h>

static const char *variable(const char *name, const char *fallback) {
    const char *value = g_getenv(name);
    return value && *value ? value : fallback;
}

static gboolean append_expansion(const GMatchInfo *match, GString *result, [[maybe_unused]] void *unused) {
    g_autofree char *whole = g_match_info_fetch(match, 0);
    g_autofree char *name = g_match_info_fetch(match, 1);
    g_string_append(result, *whole == '~' ? g_get_home_dir() : variable(name, whole));
    return FALSE;
}

// Expands ~, $NAME and ${NAME} as huggingface_hub does, or the two would use different folders.
static char *path_variable(const char *name, const char *fallback) {
    g_autoptr(GRegex) pattern = g_regex_new("^~(?=/|$)|\\$(?|(\\w+)|\\{(\\w+)\\})", G_REGEX_RAW, 0, NULL);
    return g_regex_replace_eval(pattern, variable(name, fallback), -1, 0, 0, append_expansion, NULL, NULL);
}

static double seconds_variable(const char *name, double fallback) {
    double seconds = g_ascii_strtod(variable(name, ""), NULL);
    return seconds > 0 ? seconds : fallback;
}

static char *read_token(const char *home) {
    char *token = g_strdup(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL)));
    g_autofree char *usual_path = g_build_filename(home, "token", NULL);
    g_autofree char *path = path_variable("HF_TOKEN_PATH", usual_path);
    if ((token || g_file_get_contents(path, &token, NULL, NULL)) && !*g_strstrip(token))
        g_clear_pointer(&token, g_free);
    return token;
}

HubSettings hub_settings_read(void) {
    g_autofree char *usual_home = g_build_filename(variable("XDG_CACHE_HOME", "~/.cache"), "huggingface", NULL);
    g_autofree char *home = path_variable("HF_HOME", usual_home);
    g_autofree char *usual_cache = g_build_filename(home, "hub", NULL);
    char *endpoint = g_strdup(variable("HF_ENDPOINT", "https://huggingface.co"));
    while (g_str_has_suffix(endpoint, "/"))
        endpoint[strlen(endpoint) - 1] = '\0';
    const char *offline = variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", ""));
    return (HubSettings){
        .cache = path_variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", usual_cache)),
        .endpoint = endpoint,
        .token = read_token(home),
        .ca_file = variable("SSL_CERT_FILE", variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL))),
        .ca_folder = variable("SSL_CERT_DIR", NULL),
        .head_timeout = seconds_variable("HF_HUB_ETAG_TIMEOUT", 10),
        .get_timeout = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", 30),
        .offline = g_regex_match_simple("^(1|on|yes|true)$", offline, G_REGEX_CASELESS | G_REGEX_RAW, 0),
    };
}

void hub_settings_clear(HubSettings *settings) {
    g_clear_pointer(&settings->cache, g_free);
    g_clear_pointer(&settings->endpoint, g_free);
    g_clear_pointer(&settings->token, g_free);
}
