#include "hub/http.h"

#include <string.h>

#include "base/log.h"

enum { MAX_REDIRECTS = 10, RECEIVE_BUFFER = 512 << 10 };

typedef struct {
    CURL *curl;
    HttpReply *reply;
    HttpSink *sink;
    int64_t position; // in the file, of the next byte; -1 before the body
    double timeout, last_heard;
    GError *sink_error;
} Transfer;

const char *http_header(const HttpReply *reply, const char *name) {
    const char *value = g_hash_table_lookup(reply->headers, name);
    return value ? value : "";
}

int64_t http_header_count(const HttpReply *reply, const char *name) {
    gint64 count;
    return g_ascii_string_to_signed(http_header(reply, name), 10, 0, G_MAXINT64, &count, NULL) ? count : -1;
}

void http_reply_clear(HttpReply *reply) {
    g_clear_pointer(&reply->headers, g_hash_table_unref);
    g_clear_pointer(&reply->host, g_free);
}

static size_t on_header(char *line, [[maybe_unused]] size_t one, size_t count, void *context) {
    Transfer *transfer = context;
    const char *colon = memchr(line, ':', count);
    if (colon) {
        char *value = g_strndup(colon + 1, line + count - colon - 1);
        g_hash_table_insert(transfer->reply->headers, g_ascii_strdown(line, colon - line), g_strstrip(value));
    }
    transfer->last_heard = clock_seconds();
    return count;
}

static size_t on_body(char *bytes, [[maybe_unused]] size_t one, size_t count, void *context) {
    Transfer *transfer = context;
    long status = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
    if (!transfer->sink || (status != 200 && status != 206))
        return count;
    if (transfer->position < 0) {
        const char *range = status == 206 ? strchr(http_header(transfer->reply, "content-range"), ' ') : NULL;
        transfer->position = range ? g_ascii_strtoll(range, NULL, 10) : 0;
    }
    if (!transfer->sink->write(transfer->sink, transfer->position, bytes, count, &transfer->sink_error))
        return 0;
    transfer->position += (int64_t)count;
    transfer->last_heard = clock_seconds();
    return count;
}

// libcurl's own low-speed limit averages over several seconds and leaves out connecting.
static int has_stalled(void *context, [[maybe_unused]] curl_off_t to_receive, [[maybe_unused]] curl_off_t received,
                       [[maybe_unused]] curl_off_t to_send, [[maybe_unused]] curl_off_t sent) {
    const Transfer *transfer = context;
    return clock_seconds() - transfer->last_heard > transfer->timeout;
}

static bool send_hop(HttpReply *reply, CURL *curl, const HubSettings *settings, const char *url, HttpSink *sink,
                     GError **error) {
    double timeout = sink ? settings->get_timeout : settings->head_timeout;
    Transfer transfer = {curl, reply, sink, .position = -1, .timeout = timeout, .last_heard = clock_seconds()};
    g_autofree char *range = sink && sink->held ? g_strdup_printf("%" G_GINT64_FORMAT "-", sink->held) : NULL;
    // A compressed reply would have another length and ETag than the file.
    struct curl_slist *headers = curl_slist_append(NULL, "Accept-Encoding: identity");
    if (settings->token && reply->from_endpoint) {
        g_autofree char *authorization = g_strconcat("Authorization: Bearer ", settings->token, NULL);
        headers = curl_slist_append(headers, authorization);
    }
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!sink);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "kvcal/" KVCAL_VERSION);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, has_stalled);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (settings->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
    if (settings->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder);

    CURLcode code = curl_easy_perform(curl);
    reply->transport = code == CURLE_ABORTED_BY_CALLBACK ? CURLE_OPERATION_TIMEDOUT : code;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply->status);
    curl_slist_free_all(headers);
    if (transfer.sink_error)
        g_propagate_error(error, transfer.sink_error);
    return !transfer.sink_error;
}

// NULL unless `url` is http or https.
static char *web_host(const char *url) {
    g_autoptr(GUri) uri = g_uri_parse(url, G_URI_FLAGS_ENCODED | G_URI_FLAGS_PARSE_RELAXED, NULL);
    bool is_web = uri && g_strv_contains((const char *[]){"http", "https", NULL}, g_uri_get_scheme(uri));
    return is_web ? g_strdup(g_uri_get_host(uri)) : NULL;
}

// Compares text up to the path's first slash, so that no two URL parsers can disagree about the host.
static bool is_at_endpoint(const char *url, const char *endpoint) {
    size_t origin = strchrnul(strstr(endpoint, "://") + 3, '/') - endpoint;
    return g_ascii_strncasecmp(url, endpoint, origin) == 0 && url[origin] == '/';
}

bool http_send(HttpReply *reply, CURL *curl, const HubSettings *settings, const char *url, HttpRequest request,
               GError **error) {
    g_autofree char *endpoint_host = web_host(settings->endpoint);
    if (!endpoint_host)
        return fail_input(error, "HF_ENDPOINT is not an http or https address: write it like https://huggingface.co");
    if (settings->token && !g_regex_match_simple("^[!-~]+$", settings->token, G_REGEX_RAW, 0))
        return fail_input(error, "the hub token has a space or a special character: set HF_TOKEN to the token alone");

    g_autofree char *target = g_strdup(url);
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        http_reply_clear(reply);
        *reply = (HttpReply){.headers = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free),
                             .host = web_host(target),
                             .from_endpoint = is_at_endpoint(target, settings->endpoint)};
        if (!reply->host)
            break;
        if (!send_hop(reply, curl, settings, target, request.sink, error))
            return false;
        const char *next = NULL;
        curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &next);
        if (reply->transport != CURLE_OK || !next || (request.final_with && *http_header(reply, request.final_with)))
            return true;
        g_free(target);
        target = g_strdup(next);
    }
    return fail_run(error, "%s redirects in a loop or away from the web: check HF_ENDPOINT and the proxy",
                    endpoint_host);
}
