#include "pass/scoring.h"

// A row of the last arm's logits against the reference's. The gaps are the first less the second.
typedef struct {
    float least_gap, most_gap;
    double sum, reference_sum, squares, reference_squares, products;
} RowComparison;

typedef struct {
    Arena arena;
    Matrix reference_logits, arm_logits; // one tile each
    Score *scores;                       // [arm][scored]
    const int32_t *targets;
    RowComparison *rows; // on the host, [scored]; or NULL
    float *tiles;        // for those, on the host
} Scorer;

static void scorer_clear(Scorer *scorer) {
    arena_clear(&scorer->arena);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Scorer, scorer_clear)

static Scorer scorer_new(const Engine *engine, Window window, int count) {
    Scorer made = {.arena = engine_new_arena(engine)};
    int64_t rows = MIN(window.scored, engine->chunk_rows), cols = engine->device->chunk_vocabulary;
    made.reference_logits = arena_matrix(&made.arena, TYPE_F32, rows, cols);
    made.arm_logits = arena_matrix(&made.arena, TYPE_F32, rows, cols);
    made.scores = arena_allocate(&made.arena, count * window.scored * sizeof *made.scores);
    made.targets = arena_upload(&made.arena, window.tokens + window.context + 1, window.scored * sizeof *made.targets);
    return made;
}

size_t score_bytes(const Engine *engine, Window window, int count) {
    Engine counting = *engine;
    counting.only_counts = true;
    g_auto(Scorer) scorer = scorer_new(&counting, window, count);
    return scorer.arena.bytes;
}

static void compare_row(RowComparison *row, const float *ours, const float *theirs, int64_t count) {
    float least = row->least_gap, most = row->most_gap;
    double sum = 0, reference_sum = 0, squares = 0, reference_squares = 0, products = 0;
#pragma omp simd reduction(+ : sum, reference_sum, squares, reference_squares, products) reduction(min : least)        \
    reduction(max : most)
    for (int64_t i = 0; i < count; i++) {
        double a = ours[i], r = theirs[i];
        least = MIN(least, ours[i] - theirs[i]);
        most = MAX(most, ours[i] - theirs[i]);
        sum += a;
        reference_sum += r;
        squares += a * a;
        reference_squares += r * r;
        products += a * r;
    }
    *row = (RowComparison){least,
                           most,
                           row->sum + sum,
                           row->reference_sum + reference_sum,
                           row->squares + squares,
                           row->reference_squares + reference_squares,
                           row->products + products};
}

static void scorer_compare_rows(Scorer *scorer, int64_t scored) {
    scorer->rows = arena_on_host(&scorer->arena, scored * sizeof *scorer->rows);
    scorer->tiles = arena_on_host(&scorer->arena, 2 * matrix_bytes(scorer->arm_logits));
    for (int64_t i = 0; i < scored; i++)
        scorer->rows[i] = (RowComparison){.least_gap = INFINITY, .most_gap = -INFINITY};
}

static void compare_tiles(const Scorer *scorer, int64_t first, Matrix logits, Matrix reference) {
    Device *device = scorer->arena.device;
    int64_t values = logits.rows * logits.stride;
    float *ours = scorer->tiles, *theirs = ours + values;
    device->ops.download(device, ours, logits.data, values * sizeof *ours);
    device->ops.download(device, theirs, reference.data, values * sizeof *theirs);
#pragma omp parallel for
    for (int64_t row = 0; row < logits.rows; row++)
        compare_row(&scorer->rows[first + row], ours + row * logits.stride, theirs + row * logits.stride, logits.cols);
}

// Gives [arm][scored] on the host, in the scorer's arena.
static const Score *scorer_run(Scorer *scorer, const Outcome *outcomes, int count, GError **error) {
    Device *device = scorer->arena.device;
    int64_t scored = outcomes->normed.rows, chunk = scorer->arm_logits.rows, step = scorer->arm_logits.cols;
    for (int i = 0; i < count; i++)
        if (!engine_head(outcomes[i].engine, false, error))
            return NULL;
    if (!arena_check(&scorer->arena, "the logits", error))
        return NULL;
    for (int tile = 0; tile < outcomes->engine->head.tile_count; tile++)
        for (int64_t first = 0; first < scored; first += chunk)
            for (int i = 0; i < count; i++) {
                const Linear *linear = &outcomes[i].engine->head.tiles[tile];
                int64_t rows = MIN(chunk, scored - first);
                Matrix reference =
                    matrix_cols(matrix_rows(scorer->reference_logits, 0, rows), 0, linear->weights.outputs);
                Matrix logits = reference;
                logits.data = i == 0 ? reference.data : scorer->arm_logits.data;
                linear_apply(device, logits, matrix_rows(outcomes[i].normed, first, rows), linear, false);
                logits.cols = reference.cols = MIN(step, outcomes[i].engine->model->config.vocabulary - tile * step);
                device->ops.score(device, scorer->scores + i * scored + first, logits, reference,
                                  scorer->targets + first, tile * step);
                if (scorer->rows && i == count - 1)
                    compare_tiles(scorer, first, logits, reference);
            }
    Score *host = arena_on_host(&scorer->arena, count * scored * sizeof *host);
    device->ops.download(device, host, scorer->scores, count * scored * sizeof *host);
    return device_finish(device, error) ? host : NULL;
}

static TokenScore token_score(const Score *scores, int64_t i, int64_t scored) {
    return (TokenScore){i < scored ? 0 : score_kl(scores[i]), score_negative_log_likelihood(scores[i]),
                        scores[i].best == scores[i % scored].best};
}

bool score_outcomes(TokenScore *out, const Outcome *outcomes, int count, Window window, size_t held_bytes,
                    GError **error) {
    g_auto(Scorer) scorer = scorer_new(outcomes->engine, window, count);
    const Score *scores = scorer_run(&scorer, outcomes, count, error);
    for (int64_t i = 0, scored = window.scored; scores && i < count * scored; i++)
        out[i] = token_score(scores, i, scored);
    engine_note_use(outcomes->engine, held_bytes + scorer.arena.bytes);
    return scores != NULL;
}

// With 0 for `share` it is the raw cosine, and with one over the vocabulary that of the centred rows.
static double row_cosine(RowComparison row, double share) {
    return (row.products - share * row.sum * row.reference_sum) /
           sqrt((row.squares - share * row.sum * row.sum) *
                (row.reference_squares - share * row.reference_sum * row.reference_sum));
}

bool score_alignment(TokenScore *out, Alignment *sum, const Outcome *outcomes, int count, Window window,
                     GError **error) {
    const Engine *engine = outcomes[count - 1].engine;
    g_auto(Scorer) scorer = scorer_new(engine, window, count);
    scorer_compare_rows(&scorer, window.scored);
    const Score *scores = scorer_run(&scorer, outcomes, count, error);
    for (int64_t i = 0, scored = window.scored; scores && i < scored; i++) {
        out[i] = token_score(scores, (count - 1) * scored + i, scored);
        sum->cosine += row_cosine(scorer.rows[i], 1.0 / engine->model->config.vocabulary) / (double)scored;
        sum->raw_cosine += row_cosine(scorer.rows[i], 0) / (double)scored;
    }
    return scores != NULL;
}

bool score_window(TokenScore *scores, Engine *engine, Window window, Arms arms, GError **error) {
    g_auto(Arena) arena = arena_new(engine->device);
    g_autofree Outcome *outcomes = g_new0(Outcome, arms.count);
    return forward_window(outcomes, &arena, engine, window, arms, error) &&
           score_outcomes(scores, outcomes, arms.count, window, arena.bytes, error);
}

bool score_distance(Distance *distance, const Outcome outcomes[2], Window window, bool with_gap, GError **error) {
    g_auto(Scorer) scorer = scorer_new(outcomes[1].engine, window, 2);
    if (with_gap)
        scorer_compare_rows(&scorer, window.scored);
    const Score *scores = scorer_run(&scorer, outcomes, 2, error);
    *distance = (Distance){0};
    for (int64_t i = 0; scores && i < window.scored; i++) {
        Score score = scores[window.scored + i];
        distance->mean_kl += score_kl(score) / (double)window.scored;
        if (!with_gap)
            continue;
        double shift = (double)score.max - score.reference_max + log(score.sum / score.reference_sum);
        distance->largest_gap =
            fmax(distance->largest_gap, fmax(scorer.rows[i].most_gap - shift, shift - scorer.rows[i].least_gap));
    }
    return scores != NULL;
}
