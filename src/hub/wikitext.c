// WikiText-2, from the archive that llama.cpp's perplexity figures use.
#include "hub/hub.h"

#include <zip.h>

#include "hub/snapshot.h"
#include "hub/store.h"

#define ARCHIVE "wikitext-2-raw-v1.zip"

enum { MAX_SPLIT_BYTES = 256 << 20 }; // the largest split has 11 MB

G_DEFINE_AUTOPTR_CLEANUP_FUNC(zip_t, zip_discard)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(zip_file_t, zip_fclose)

static bool gather_archive(HubRepo *repo, [[maybe_unused]] const void *wanted, GError **error) {
    return snapshot_get(repo, ARCHIVE, "give the text as a file instead", error);
}

static GBytes *unzip(const char *path, const char *member) {
    g_autoptr(zip_t) archive = zip_open(path, ZIP_RDONLY, NULL);
    zip_stat_t status;
    if (!archive || zip_stat(archive, member, 0, &status) != 0 || status.size > MAX_SPLIT_BYTES)
        return NULL;
    g_autoptr(zip_file_t) file = zip_fopen_index(archive, status.index, 0);
    g_autofree char *text = g_malloc0(status.size + 1);
    char beyond; // libzip checks the CRC only on a read at the end
    if (!file || zip_fread(file, text, status.size) != (zip_int64_t)status.size || zip_fread(file, &beyond, 1) != 0)
        return NULL;
    return g_bytes_new_take(g_steal_pointer(&text), status.size);
}

GBytes *hub_fetch_wikitext(const char *split, GError **error) {
    if (!g_strv_contains((const char *[]){"train", "valid", "test", NULL}, split)) {
        error_set(error, EXIT_BAD_INPUT, "WikiText-2 has no split '%s': choose train, valid or test", split);
        return NULL;
    }
    g_auto(HubRepo) repo = {0};
    hub_repo_open(&repo, "ggml-org/ci", true);
    if (!snapshot_fetch(&repo, ARCHIVE, gather_archive, NULL, error))
        return NULL;
    g_autofree char *path = store_file_path(&repo, ARCHIVE);
    g_autofree char *member = g_strdup_printf("wikitext-2-raw/wiki.%s.raw", split);
    GBytes *text = unzip(path, member);
    if (!text)
        error_set(error, EXIT_FAILED, "cannot read %s from %s: delete the file that it links to and run again", member,
                  path);
    return text;
}
