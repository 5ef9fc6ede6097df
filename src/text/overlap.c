#include "text/overlap.h"

#include <string.h>

enum { RUN = 32, MARKS = 16, MARK_DIGITS = 8 };

typedef struct {
    int64_t all, shared, shared_once;
} Tally;

// Runs are told apart by this alone: among millions, chance matches stay far under a tenth. Result folders store it.
static guint hash_run(const int32_t *run) {
    guint hash = 0;
    for (int i = 0; i < RUN; i++)
        hash = hash * 1000003u + (guint)run[i];
    return hash;
}

static int occurrences(GHashTable *runs, guint hash) {
    return GPOINTER_TO_INT(g_hash_table_lookup(runs, GUINT_TO_POINTER(hash)));
}

void overlap_add_runs(GHashTable *runs, const int32_t *ids, int64_t length) {
    for (int64_t first = 0; first + RUN <= length; first++) {
        guint hash = hash_run(ids + first);
        g_hash_table_insert(runs, GUINT_TO_POINTER(hash), GINT_TO_POINTER(occurrences(runs, hash) + 1));
    }
}

GHashTable *overlap_runs(const Samples *samples) {
    GHashTable *runs = g_hash_table_new(NULL, NULL);
    overlap_add_runs(runs, (const int32_t *)samples->tokens->data, samples->tokens->len);
    return runs;
}

static void count_run(Tally *tally, GHashTable *runs, guint hash) {
    int found = occurrences(runs, hash);
    *tally = (Tally){tally->all + 1, tally->shared + (found > 0), tally->shared_once + (found == 1)};
}

static Tally tally_of(GHashTable *runs, const int32_t *ids, int64_t length) {
    Tally tally = {0};
    for (int64_t first = 0; first + RUN <= length; first++)
        count_run(&tally, runs, hash_run(ids + first));
    return tally;
}

static bool is_copy(Tally tally) {
    return 2 * tally.shared > tally.all;
}

static bool is_passage(Tally tally) {
    return is_copy(tally) || 10 * tally.shared_once > tally.all;
}

bool overlap_is_copy(GHashTable *runs, const int32_t *ids, int64_t length) {
    return is_copy(tally_of(runs, ids, length));
}

bool overlap_shares_passage(GHashTable *runs, const int32_t *ids, int64_t length) {
    return is_passage(tally_of(runs, ids, length));
}

bool overlap_in_samples(GHashTable *runs, const Samples *samples) {
    Batch all = samples_batch(samples, 0, samples_count(samples));
    for (int64_t sample = 0; sample < all.count; sample++)
        if (overlap_shares_passage(runs, batch_sample(all, sample), batch_length(all, sample)))
            return true;
    return false;
}

// The first token may be a BOS that the text does not have there.
char *overlap_marks(const int32_t *ids, int64_t length) {
    GString *marks = g_string_new(NULL);
    for (int mark = 0; length > RUN && mark < MARKS; mark++)
        g_string_append_printf(marks, "%0*x", MARK_DIGITS, hash_run(ids + 1 + (length - RUN - 1) * mark / (MARKS - 1)));
    return g_string_free(marks, FALSE);
}

bool overlap_shares_marks(GHashTable *runs, const char *marks) {
    Tally tally = {0};
    for (size_t first = 0, size = strlen(marks); first + MARK_DIGITS <= size; first += MARK_DIGITS) {
        g_autofree char *digits = g_strndup(marks + first, MARK_DIGITS);
        count_run(&tally, runs, (guint)g_ascii_strtoull(digits, NULL, 16));
    }
    return is_passage(tally);
}
