#include "commands/delivery.h"

#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/stored.h"
#include "cache/plugin.h"
#include "cluster/cluster.h"
#include "job/job_file.h"
#include "output/publish.h"
#include "report/report.h"

void delivery_name(ResultFolder *folder, const Options *options, const char *model, const GString *state) {
    g_autofree char *saved = job_file_text(options), *files = g_strconcat(state->str, plugin_hash(), NULL);
    g_autofree char *hash = stored_hash_text(XXH3_64bits(files, strlen(files)));
    folder->job = g_strdup_printf("# kvcal %s, files %s\n%s", KVCAL_VERSION, hash, saved);
    g_autofree char *absolute = g_canonicalize_filename(model, NULL), *name = g_path_get_basename(absolute);
    g_strcanon(name, G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS ".-", '_');
    folder->path = options->out ? g_strdup(options->out)
                                : g_strdup_printf("results/%s-%s-%08x", command_table[options->command].name, name,
                                                  (unsigned)XXH3_64bits(folder->job, strlen(folder->job)));
}

void delivery_share(ResultFolder *folder) {
    cluster_share(&folder->finished, sizeof folder->finished);
    cluster_share_text(&folder->path);
    cluster_share_text(&folder->job);
}

void delivery_describe(Results *results, const Options *options, double started, json_t *particulars) {
    json_t *summary =
        json_pack("{si ss ss si sf}", "format_version", FORMAT_VERSION, "kvcal_version", KVCAL_VERSION, "command",
                  command_table[options->command].name, "ranks", cluster_size(), "seconds", clock_seconds() - started);
    json_object_update_new(summary, particulars);
    json_object_update_new(summary, results->summary);
    results->summary = summary;
}

// A job that is refused only after long work still stores that.
static bool check_not_refused(const json_t *summary, GError **error) {
    const char *refusal = json_member_text(summary, "refusal", NULL);
    return !refusal || fail_input(error, "%s", refusal);
}

static bool conclude(const ResultFolder *folder, const json_t *summary, GError **error) {
    printf("\nResults: %s\n", folder->path);
    const char *miss = json_member_text(summary, "missed_limit", NULL);
    return !miss || fail_run(error, "%s", miss);
}

static bool print_stored(const ResultFolder *folder, GError **error) {
    g_autoptr(json_t) summary = folder_read_summary(folder->path, error);
    if (!summary || !check_not_refused(summary, error))
        return false;
    log_say("This job has finished before; --force runs it again.");
    report_print(summary);
    return conclude(folder, summary, error);
}

bool delivery_finish(const ResultFolder *folder, const Results *results, const Tokenizer *tokenizer, GError **error) {
    // Printed first, so that the answer survives a disk that is full.
    if (!folder->finished && cluster_leads() && check_not_refused(results->summary, NULL))
        report_print(results->summary);
    g_autoptr(GString) report =
        !folder->finished && cluster_leads() ? report_html(results, folder->job, tokenizer) : NULL;
    if (folder->finished
            ? !cluster_agree(!cluster_leads() || print_stored(folder, error), error)
            : !folder_commit(folder, results, report, error) || !check_not_refused(results->summary, error))
        return false;
    log_detail("finished");
    return folder->finished || cluster_agree(!cluster_leads() || conclude(folder, results->summary, error), error);
}
