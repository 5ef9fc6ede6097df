#include "commands/reuse.h"

#include <glob.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/stored.h"
#include "cache/plan.h"
#include "cluster/cluster.h"
#include "job/job_file.h"
#include "output/span_rows.h"

char *reuse_arm_hash(const Arm *arm) {
    g_autoptr(json_t) plan = plan_to_json(arm);
    g_autofree char *text = json_dumps(plan, 0);
    uint64_t hash = XXH3_64bits(text, strlen(text));
    if (arm->tables)
        hash = XXH3_64bits_withSeed(g_bytes_get_data(arm->tables, NULL), g_bytes_get_size(arm->tables), hash);
    if (arm->scales)
        hash = XXH3_64bits_withSeed(arm->scales, side_count(arm->config) * SCALES_MAX * sizeof *arm->scales, hash);
    return stored_hash_text(hash);
}

// Of all but the arms that a row depends on. The fit text matters only through an arm's scales, and the
// plug-in through its plan.
static char *setup_hash(const Run *run) {
    Options rest = *run->options;
    rest.arms = rest.plugin = rest.fit_text = rest.tokens_hash = NULL;
    rest.numbers_set &= ~option_bit(option_find("fit-length", NULL));
    g_autofree char *job = job_file_text(&rest), *text = g_strconcat(KVCAL_VERSION, job, run->model_stamp, NULL);
    const GArray *tokens = run->inputs.sets[SET_SCORED].tokens;
    return stored_hash_text(
        XXH3_64bits_withSeed(tokens->data, tokens->len * sizeof(int32_t), XXH3_64bits(text, strlen(text))));
}

// NULL unless the folder holds a finished run of this set-up.
static json_t *read_kin(const char *folder, const char *setup) {
    g_autoptr(json_t) summary = folder_read_summary(folder, NULL);
    return g_strcmp0(json_member_text(summary, "setup_hash", ""), setup) == 0 ? g_steal_pointer(&summary) : NULL;
}

static gboolean has_name(const void *arm, const void *name) {
    return g_str_equal(((const Arm *)arm)->name, name);
}

bool reuse_extends(bool *answer, const Run *run, GError **error) {
    g_autofree char *setup = setup_hash(run);
    g_autoptr(json_t) summary = read_kin(run->folder.path, setup);
    const char *name;
    json_t *hash;
    json_object_foreach(json_object_get(summary, "arm_hashes"), name, hash) {
        if (!g_ptr_array_find_with_equal_func(run->arms, name, has_name, NULL))
            return fail_input(error,
                              "%s also holds the arm %s, which would be lost; add it to --arms, choose another --out, "
                              "or pass --force to overwrite it",
                              run->folder.path, name);
    }
    *answer = summary != NULL;
    return true;
}

static int count_filled(const Measurements *all) {
    int count = 0;
    for (int i = 0; i < all->count; i++)
        count += all->arms[i].is_filled;
    return count;
}

// With `replaces`, the folder will be written anew, so any row that cannot be taken over is an error.
static bool take_rows(Measurements *all, const char *folder, bool replaces, const Run *run, const char *setup,
                      GError **error) {
    g_autoptr(json_t) summary = read_kin(folder, setup);
    if (!summary)
        return true;
    const char *device = json_member_text(summary, "device", "");
    if (!g_str_equal(device, run->binding.device->name))
        return !replaces || fail_input(error,
                                       "%s was measured on %s, not %s; choose another --out, or pass --force to "
                                       "measure all its arms again",
                                       folder, device, run->binding.device->name);
    g_autofree bool *wanted = g_new0(bool, all->count);
    for (int i = 0; i < all->count; i++) {
        const Arm *arm = all->arms[i].arm;
        g_autofree char *hash = reuse_arm_hash(arm);
        const char *stored = json_member_text(json_object_get(summary, "arm_hashes"), arm->name, NULL);
        wanted[i] = !all->arms[i].is_filled && g_strcmp0(stored, hash) == 0;
        if (replaces && stored && !wanted[i])
            return fail_input(error,
                              "%s holds an arm %s with another plan or other scales; choose another --out, or pass "
                              "--force to overwrite it",
                              folder, arm->name);
    }
    int before = count_filled(all);
    if (!span_rows_read(all, wanted, folder, summary, error))
        return false;
    if (count_filled(all) > before)
        log_say("The rows of %d of %d arms are taken from %s.", count_filled(all) - before, all->count, folder);
    return true;
}

static bool take_from_anywhere(Measurements *all, const Run *run, const char *setup, GError **error) {
    if (run->options->force || run->options->out)
        return !run->folder.is_extended || take_rows(all, run->folder.path, true, run, setup, error);
    // A default name has only plain characters, and ends in a hash.
    g_autofree char *pattern =
        g_strdup_printf("%.*s-*", (int)(strrchr(run->folder.path, '-') - run->folder.path), run->folder.path);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        g_autoptr(GError) damage = NULL;
        if (!take_rows(all, found.gl_pathv[i], false, run, setup, &damage))
            log_say("No rows are taken from an earlier run: %s", damage->message);
    }
    globfree(&found);
    return true;
}

static void share_rows(Measurements *all) {
    for (Measurement *arm = all->arms; arm < all->arms + all->count; arm++) {
        cluster_share(&arm->is_filled, sizeof arm->is_filled);
        if (!arm->is_filled)
            continue;
        cluster_share(&arm->precision, sizeof arm->precision);
        cluster_share(&arm->figures, sizeof arm->figures);
        cluster_share(arm->scores, all->spans * all->scored * sizeof *arm->scores);
        cluster_share(arm->costs, all->spans * sizeof *arm->costs);
    }
}

static void add_hashes(Results *results, const Run *run, const char *setup) {
    json_t *hashes = json_object();
    for (guint i = 0; i < run->arms->len; i++) {
        g_autofree char *hash = reuse_arm_hash(run->arms->pdata[i]);
        json_object_set_new(hashes, ((const Arm *)run->arms->pdata[i])->name, json_string(hash));
    }
    json_object_update_new(results->summary, json_pack("{ss so}", "setup_hash", setup, "arm_hashes", hashes));
}

bool reuse_rows(Measurements *measurements, const Run *run, Results *results, GError **error) {
    g_autofree char *setup = cluster_leads() ? setup_hash(run) : NULL;
    if (!cluster_agree(!cluster_leads() || take_from_anywhere(measurements, run, setup, error), error))
        return false;
    share_rows(measurements);
    if (cluster_leads())
        add_hashes(results, run, setup);
    return true;
}
