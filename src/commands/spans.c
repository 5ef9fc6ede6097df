// While there is a span for every rank, a task is a span with all its arms. The spans that are left over are dealt out
// by arms: each rank takes its share through the layers, the references' outcomes travel, and each rank scores its own.
#include "commands/spans.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/tasks.h"
#include "commands/not_finite.h"
#include "commands/precision.h"

// Consecutive arms of one span. Where they lack the reference, it is lent to them as one more outcome before theirs.
typedef struct {
    int span, first_arm, count;
    Outcome *outcomes; // [count + borrows]
    TaskCost cost;
} Piece;

// An item of the spans x arms is numbered span * arms + arm.
typedef struct {
    Measurements *out;
    const Run *run;
    Arms arms;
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

static Window window_at(const Work *work, int span) {
    return window_of(work->out->windows, span, work->out->scored);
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
                               arms_slice(work->arms, piece->first_arm, piece->count), error);
    add_cost(piece, engine, started);
    return done;
}

// If a borrowed reference is not finite, that is the fault to name.
static bool check_piece(const Piece *piece, const TokenScore *scores, const Work *work, GError **error) {
    Window window = window_at(work, piece->span);
    return precision_can_retreat(work->run) ||
           (check_finite(work->run, scores, window, arms_slice(work->arms, 0, 1), error) &&
            check_finite(work->run, scores + borrows(piece) * window.scored, window,
                         arms_slice(work->arms, piece->first_arm, piece->count), error));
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
        memcpy(row->scores, scores + (i + borrows(piece)) * scored, scored * sizeof *scores);
    }
    return true;
}

static void keep_rows(const Work *work, const char *rows, int64_t first_item, int64_t end_item) {
    for (int64_t item = first_item; item < end_item; item++, rows += row_bytes(work)) {
        Measurement *arm = &work->out->arms[item % work->arms.count];
        int64_t span = item / work->arms.count, scored = work->out->scored;
        arm->costs[span] = ((const Row *)rows)->cost;
        memcpy(arm->scores + span * scored, ((const Row *)rows)->scores, scored * sizeof *arm->scores);
    }
}

static bool whole_span_task(void *result, int span, void *context, GError **error) {
    const Work *work = context;
    g_auto(Arena) arena = arena_new(work->run->binding.device);
    Piece piece = {.span = span, .count = work->arms.count};
    return forward_piece(&piece, &arena, work, error) && score_piece(result, &piece, &arena, work, error);
}

static bool score_whole_spans(Work *work, const char *name, GError **error) {
    g_autofree char *rows =
        tasks_run(&(Phase){name, work->whole_spans, work->arms.count * row_bytes(work), whole_span_task, work}, error);
    if (rows)
        keep_rows(work, rows, 0, (int64_t)work->whole_spans * work->arms.count);
    return rows != NULL;
}

// The first item of a share. A share has no more items than there are arms, and its number is its rank's.
static int64_t share_start(const Work *work, int share) {
    int64_t first = (int64_t)work->whole_spans * work->arms.count;
    return first + (work->out->spans * work->arms.count - first) * share / work->share_count;
}

static bool forward_share_task(G_GNUC_UNUSED void *result, int share, void *context, GError **error) {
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

static bool score_share_task(void *result, G_GNUC_UNUSED int share, void *context, GError **error) {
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
    g_autofree void *ran = tasks_run(&(Phase){forward_name, work->share_count, 1, forward_share_task, work}, error);
    if (!ran)
        return false;
    for (int span = work->whole_spans, lender = 0; span < work->out->spans; span++) {
        while (share_start(work, lender + 1) <= (int64_t)span * work->arms.count)
            lender++;
        lend_reference(work, span, lender);
    }
    size_t bytes = work->arms.count * row_bytes(work);
    g_autofree char *rows = tasks_run(&(Phase){score_name, work->share_count, bytes, score_share_task, work}, error);
    for (int share = 0; rows && share < work->share_count; share++)
        keep_rows(work, rows + share * bytes, share_start(work, share), share_start(work, share + 1));
    return rows != NULL;
}

bool spans_score(Measurements *out, const Run *run, const char *name, GError **error) {
    g_autoptr(GPtrArray) arms = g_ptr_array_new();
    for (int i = 0; i < out->count; i++)
        g_ptr_array_add(arms, (Arm *)out->arms[i].arm);
    g_autoptr(GArray) pieces = g_array_new(FALSE, FALSE, sizeof(Piece));
    int left_over = (int)(out->spans % cluster_size());
    Work work = {.out = out,
                 .run = run,
                 .arms = arms_in(arms),
                 .whole_spans = (int)out->spans - left_over,
                 .share_count = MIN(cluster_size(), left_over * out->count),
                 .arena = arena_new(run->binding.device),
                 .pieces = pieces};
    bool done = (work.whole_spans == 0 || score_whole_spans(&work, name, error)) &&
                (left_over == 0 || score_shared_spans(&work, name, error));
    arena_clear(&work.arena);
    return done;
}
