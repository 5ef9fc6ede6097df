#include "pass/scoring.h"

typedef struct {
    float least, most;
} GapRange;

typedef struct {
    Arena arena;
    Matrix reference_logits, arm_logits; // one tile each
    Score *scores;                       // [arm][scored]
    const int32_t *targets;
    GapRange *gaps; // on the host, [scored], of the last arm's logits less the reference's; or NULL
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

static void widen_gaps(GapRange *gaps, Device *device, Matrix logits, Matrix reference) {
    g_autofree float *ours = g_new0(float, logits.cols), *theirs = g_new0(float, logits.cols);
    for (int64_t row = 0; row < logits.rows; row++) {
        device->ops.download(device, ours, matrix_at(logits, row, 0), logits.cols * sizeof *ours);
        device->ops.download(device, theirs, matrix_at(reference, row, 0), logits.cols * sizeof *theirs);
        for (int64_t col = 0; col < logits.cols; col++)
            gaps[row] =
                (GapRange){MIN(gaps[row].least, ours[col] - theirs[col]), MAX(gaps[row].most, ours[col] - theirs[col])};
    }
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
                if (scorer->gaps && i == count - 1)
                    widen_gaps(scorer->gaps + first, device, logits, reference);
            }
    Score *host = arena_on_host(&scorer->arena, count * scored * sizeof *host);
    device->ops.download(device, host, scorer->scores, count * scored * sizeof *host);
    return device_finish(device, error) ? host : NULL;
}

bool score_outcomes(TokenScore *out, const Outcome *outcomes, int count, Window window, size_t held_bytes,
                    GError **error) {
    g_auto(Scorer) scorer = scorer_new(outcomes->engine, window, count);
    const Score *scores = scorer_run(&scorer, outcomes, count, error);
    for (int64_t i = 0, scored = window.scored; scores && i < count * scored; i++)
        out[i] = (TokenScore){i < scored ? 0 : score_kl(scores[i]), score_negative_log_likelihood(scores[i]),
                              scores[i].best == scores[i % scored].best};
    engine_note_use(outcomes->engine, held_bytes + scorer.arena.bytes);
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
    scorer.gaps = with_gap ? arena_on_host(&scorer.arena, window.scored * sizeof *scorer.gaps) : NULL;
    for (int64_t i = 0; with_gap && i < window.scored; i++)
        scorer.gaps[i] = (GapRange){INFINITY, -INFINITY};
    const Score *scores = scorer_run(&scorer, outcomes, 2, error);
    *distance = (Distance){0};
    for (int64_t i = 0; scores && i < window.scored; i++) {
        Score score = scores[window.scored + i];
        distance->mean_kl += score_kl(score) / (double)window.scored;
        if (!with_gap)
            continue;
        double shift = (double)score.max - score.reference_max + log(score.sum / score.reference_sum);
        distance->largest_gap =
            fmax(distance->largest_gap, fmax(scorer.gaps[i].most - shift, shift - scorer.gaps[i].least));
    }
    return scores != NULL;
}
