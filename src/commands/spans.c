// While there is a span for every rank, a task is a span with all its arms. The spans that are left over are dealt out
// by arms: each rank takes its share through the layers, the references' outcomes travel, and each rank scores its own.
// The journal has a record for each span and arm, so it does not depend on that split.
#include "commands/spans.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "commands/not_finite.h"
#include "commands/precision.h"
#include "commands/reuse.h"

// Consecutive arms of one span. Where they lack the reference, it is lent to them as one more outcome before theirs.
typedef struct {
    int span, first_arm, count;
    Outcome *outcomes; // [count + borrows]
    TaskCost cost;
} Piece;

// Spans are numbered among those that are still to do, and an item of the spans x arms is span * arms + arm.
typedef struct {
    Measurements *out;
    const Run *run;
    Arms arms;
    JournalKey *keys; // [all spans][arm]
    GArray *to_do;    // of int: their numbers among all
    int whole_spans, share_count;
    Arena arena;
    GArray *pieces; // of this rank's share
} Work;

// A task gives up to one of these for each arm.
typedef struct {
    TaskCost cost;
    TokenScore scores[]; // [scored]
} Row;

static size_t row_bytes(const Work *work) {
    return round_up(sizeof(Row) + work->out->scored * sizeof(TokenScore), sizeof(double));
}

static int among_all(const Work *work, int64_t span) {
    return g_array_index(work->to_do, int, span);
}

static Window window_at(const Work *work, int span) {
    return window_of(work->out->windows, among_all(work, span), work->out->scored);
}

static Arms arms_of_piece(const Work *work, const Piece *piece) {
    Arms arms = arms_slice(work->arms, piece->first_arm, piece->count);
    arms.keys = work->keys + (size_t)among_all(work, piece->span) * work->arms.count + piece->first_arm;
    return arms;
}

static bool borrows(const Piece *piece) {
    return piece->first_arm > 0;
}

static void add_cost(Piece *piece, const Engine *engine, double started) {
    piece->cost.seconds += (clock_seconds() - started) / piece->count;
    piece->cost.peak_bytes = fmax(piece->cost.peak_bytes, (double)engine->peak_bytes);
}

static bool forward_piece(Piece *piece, Arena *arena, const Work *work, GError **error) {
    Engine *engine = work->run->engine;
    double started = clock_seconds();
    engine->peak_bytes = 0;
    piece->outcomes = arena_on_host(arena, (piece->count + borrows(piece)) * sizeof *piece->outcomes);
    bool done = forward_window(piece->outcomes + borrows(piece), arena, engine, window_at(work, piece->span),
                               arms_of_piece(work, piece), error);
    add_cost(piece, engine, started);
    return done;
}

// If a borrowed reference is not finite, that is the fault to name.
static bool check_piece(const Piece *piece, const TokenScore *scores, const Work *work, GError **error) {
    Window window = window_at(work, piece->span);
    return precision_can_retreat(work->run) ||
           (check_finite(work->run, scores, window, arms_slice(work->arms, 0, 1), error) &&
            check_finite(work->run, scores + borrows(piece) * window.scored, window, arms_of_piece(work, piece),
                         error));
}

static bool score_piece(char *rows, Piece *piece, const Arena *arena, const Work *work, GError **error) {
    int64_t scored = work->out->scored;
    int count = piece->count + borrows(piece);
    g_autofree TokenScore *scores = g_new0(TokenScore, count * scored);
    double started = clock_seconds();
    work->run->engine->peak_bytes = 0;
    if (!score_outcomes(scores, piece->outcomes, count, window_at(work, piece->span), arena->bytes, error) ||
        !check_piece(piece, scores, work, error))
        return false;
    add_cost(piece, work->run->engine, started);
    for (int i = 0; i < piece->count; i++) {
        Row *row = (Row *)(rows + i * row_bytes(work));
        row->cost = piece->cost;
        row->cost.seconds += piece->outcomes[i + borrows(piece)].earlier_seconds;
        memcpy(row->scores, scores + (i + borrows(piece)) * scored, scored * sizeof *scores);
        if (!journal_put(arms_of_piece(work, piece).keys[i], row, row_bytes(work), error))
            return false;
    }
    return true;
}

static void keep_row(const Work *work, int span_among_all, int arm_number, const Row *row) {
    Measurement *arm = &work->out->arms[arm_number];
    arm->costs[span_among_all] = row->cost;
    memcpy(arm->scores + span_among_all * work->out->scored, row->scores, work->out->scored * sizeof *arm->scores);
}

static void keep_rows(const Work *work, const char *rows, int64_t first_item, int64_t end_item) {
    for (int64_t item = first_item; item < end_item; item++, rows += row_bytes(work))
        keep_row(work, among_all(work, item / work->arms.count), (int)(item % work->arms.count), (const Row *)rows);
}

static bool whole_span_task(void *result, int span, void *context, GError **error) {
    const Work *work = context;
    g_auto(Arena) arena = arena_new(work->run->binding.device);
    Piece piece = {.span = span, .count = work->arms.count};
    if (!forward_piece(&piece, &arena, work, error) || !score_piece(result, &piece, &arena, work, error))
        return false;
    journal_drop_drafts();
    return true;
}

static bool score_whole_spans(Work *work, const char *name, GError **error) {
    g_autofree char *rows = tasks_run_unsaved(
        &(Phase){name, work->whole_spans, work->arms.count * row_bytes(work), whole_span_task, work}, error);
    if (rows)
        keep_rows(work, rows, 0, (int64_t)work->whole_spans * work->arms.count);
    return rows != NULL;
}

// The first item of a share. A share has no more items than there are arms, and its number is its rank's.
static int64_t share_start(const Work *work, int share) {
    int64_t first = (int64_t)work->whole_spans * work->arms.count;
    return first + ((int64_t)work->to_do->len * work->arms.count - first) * share / work->share_count;
}

static bool forward_share_task([[maybe_unused]] void *result, int share, void *context, GError **error) {
    Work *work = context;
    for (int64_t item = share_start(work, share), end = share_start(work, share + 1); item < end;) {
        Piece piece = {.span = (int)(item / work->arms.count), .first_arm = (int)(item % work->arms.count)};
        piece.count = (int)MIN(work->arms.count - piece.first_arm, end - item);
        if (!forward_piece(&piece, &work->arena, work, error))
            return false;
        g_array_append_val(work->pieces, piece);
        item += piece.count;
    }
    return true;
}

static Piece *own_piece(const Work *work, int span) {
    for (guint i = 0; i < work->pieces->len; i++)
        if (g_array_index(work->pieces, Piece, i).span == span)
            return &g_array_index(work->pieces, Piece, i);
    return NULL;
}

static void lend_reference(Work *work, int span, int lender) {
    Device *device = work->arena.device;
    Piece *piece = own_piece(work, span);
    size_t bytes = forward_outcome_bytes(work->run->engine, window_at(work, span));
    g_autofree void *host = g_malloc(bytes);
    if (piece && !borrows(piece))
        device->ops.download(device, host, piece->outcomes[0].normed.data, bytes);
    cluster_share_from(lender, host, bytes);
    if (piece && borrows(piece)) {
        piece->outcomes[0] = piece->outcomes[1];
        piece->outcomes[0].normed.data = arena_upload(&work->arena, host, bytes);
    }
}

static bool score_share_task(void *result, [[maybe_unused]] int share, void *context, GError **error) {
    const Work *work = context;
    char *rows = result;
    bool done = arena_check(&work->arena, "the reference's scored positions", error);
    for (guint i = 0; done && i < work->pieces->len; i++) {
        Piece *piece = &g_array_index(work->pieces, Piece, i);
        done = score_piece(rows, piece, &work->arena, work, error);
        rows += piece->count * row_bytes(work);
    }
    return done;
}

static bool score_shared_spans(Work *work, const char *name, GError **error) {
    g_autofree char *forward_name = g_strconcat(name, ", split by arms", NULL);
    g_autofree char *score_name = g_strconcat(name, ", their logits", NULL);
    g_autofree void *ran =
        tasks_run_unsaved(&(Phase){forward_name, work->share_count, 1, forward_share_task, work}, error);
    if (!ran)
        return false;
    for (int span = work->whole_spans, lender = 0; span < (int)work->to_do->len; span++) {
        while (share_start(work, lender + 1) <= (int64_t)span * work->arms.count)
            lender++;
        lend_reference(work, span, lender);
    }
    size_t bytes = work->arms.count * row_bytes(work);
    g_autofree char *rows =
        tasks_run_unsaved(&(Phase){score_name, work->share_count, bytes, score_share_task, work}, error);
    if (rows)
        journal_drop_drafts();
    for (int share = 0; rows && share < work->share_count; share++)
        keep_rows(work, rows + share * bytes, share_start(work, share), share_start(work, share + 1));
    return rows != NULL;
}

// By content, as the arms that a run has to measure depend on the results that lie beside it.
static JournalKey *name_rows(const Measurements *out, NumberType type) {
    JournalKey *keys = g_new(JournalKey, out->spans * out->count);
    for (int arm = 0; arm < out->count; arm++) {
        g_autofree char *hash = reuse_arm_hash(out->arms[arm].arm);
        JournalKey key =
            journal_key(journal_key(journal_root(hash), type_name(type), out->scored), out->arms[arm].arm->name, 0);
        for (int span = 0; span < out->spans; span++) {
            Window window = window_of(out->windows, span, out->scored);
            keys[(size_t)span * out->count + arm] =
                journal_key_of(journal_key(key, "span", span), window.tokens,
                               window_length(window.context, window.scored) * sizeof *window.tokens);
        }
    }
    return keys;
}

// Takes the spans that have all their rows in the journal, and lists the others.
static void restore_spans(Work *work, const char *name) {
    const Measurements *out = work->out;
    g_autofree Row *row = g_malloc(row_bytes(work));
    for (int span = 0; cluster_leads() && span < out->spans; span++) {
        int arm = 0;
        for (; arm < out->count && journal_read(work->keys[(size_t)span * out->count + arm], row, row_bytes(work));
             arm++)
            keep_row(work, span, arm, row);
        if (arm < out->count)
            g_array_append_val(work->to_do, span);
    }
    cluster_share_array(work->to_do);
    if (work->to_do->len == out->spans)
        return;
    log_say("%s: %d of %d from the journal", name, (int)(out->spans - work->to_do->len), (int)out->spans);
    for (const Measurement *arm = out->arms; arm < out->arms + out->count; arm++) {
        cluster_share(arm->scores, out->spans * out->scored * sizeof *arm->scores);
        cluster_share(arm->costs, out->spans * sizeof *arm->costs);
    }
}

bool spans_score(Measurements *out, const Run *run, const char *name, GError **error) {
    g_autoptr(GPtrArray) arms = g_ptr_array_new();
    for (int i = 0; i < out->count; i++)
        g_ptr_array_add(arms, (Arm *)out->arms[i].arm);
    g_autoptr(GArray) pieces = g_array_new(FALSE, FALSE, sizeof(Piece)), to_do = g_array_new(FALSE, FALSE, sizeof(int));
    g_autofree JournalKey *keys = name_rows(out, run->engine->type);
    Work work = {.out = out,
                 .run = run,
                 .arms = arms_in(arms),
                 .keys = keys,
                 .to_do = to_do,
                 .arena = arena_new(run->binding.device),
                 .pieces = pieces};
    restore_spans(&work, name);
    int left_over = (int)to_do->len % cluster_size();
    work.whole_spans = (int)to_do->len - left_over;
    work.share_count = MIN(cluster_size(), left_over * out->count);
    bool done = (work.whole_spans == 0 || score_whole_spans(&work, name, error)) &&
                (left_over == 0 || score_shared_spans(&work, name, error));
    arena_clear(&work.arena);
    return done;
}
