#include "pass/probes.h"

static bool forward_exactly(Outcome *outcome, Arena *arena, Engine *engine, Window window, GError **error) {
    g_autoptr(Arm) reference = arm_reference(&engine->model->config);
    return forward_window(outcome, arena, engine, window, arms_of((const Arm *[]){reference}, 1), error);
}

// It keeps one layer at a time.
static Engine *open_exact(const Engine *engine) {
    Engine *exact = engine_open(engine->device, engine->model, TYPE_F32, 0, false);
    exact->chunk_rows = engine->chunk_rows;
    return exact;
}

bool probe_rounding(double *mean_kl, Engine *engine, Window window, GError **error) {
    g_autoptr(Engine) exact = open_exact(engine);
    g_auto(Arena) arena = arena_new(engine->device);
    Outcome outcomes[2];
    Distance distance = {0};
    bool done = forward_exactly(&outcomes[0], &arena, exact, window, error) &&
                forward_exactly(&outcomes[1], &arena, engine, window, error) &&
                score_distance(&distance, outcomes, window, false, error);
    *mean_kl = distance.mean_kl;
    return done;
}

size_t probe_rounding_bytes(const Engine *engine, Window window) {
    g_autoptr(Engine) exact = open_exact(engine);
    g_autoptr(Arm) reference = arm_reference(&engine->model->config);
    size_t pass_bytes = forward_first_group(exact, window, arms_of((const Arm *[]){reference}, 1), 0).bytes;
    return engine_planned_weight_bytes(exact) + 2 * forward_outcome_bytes(exact, window) +
           MAX(pass_bytes, score_bytes(engine, window, 2));
}

bool probe_chunking(Distance *distance, Engine *engine, Window window, int64_t chunk_rows, GError **error) {
    g_auto(Arena) arena = arena_new(engine->device);
    Window whole = {window.tokens, 0, window.context + window.scored};
    int64_t usual_rows = engine->chunk_rows;
    Outcome outcomes[2];
    engine->chunk_rows = whole.scored;
    bool done = forward_exactly(&outcomes[0], &arena, engine, whole, error);
    engine->chunk_rows = chunk_rows;
    done = done && forward_exactly(&outcomes[1], &arena, engine, window, error);
    engine->chunk_rows = usual_rows;
    if (done)
        outcomes[0].normed = matrix_rows(outcomes[0].normed, window.context, window.scored);
    return done && score_distance(distance, outcomes, window, true, error);
}
