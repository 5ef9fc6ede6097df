#include "pass/forward.h"

#include "pass/block.h"

typedef struct {
    DeviceArm arm;
    int first_layer; // before it, the trunk's residual is this arm's too
    Matrix residual;
} Lane;

// Arms on their way together. The trunk is the one whose cache stays exact the longest.
typedef struct {
    Pass *pass;
    Lane *lanes, *end, *trunk;
} Convoy;

static Lane lane_new(Pass *pass, const Arm *arm) {
    return (Lane){storage_add_arm(pass, arm), arm_first_layer(arm), pass_new_residual(pass)};
}

static void run_layer(Convoy *convoy, const LayerWeights *layer, int64_t first_row) {
    Pass *pass = convoy->pass;
    const Lane *trunk = convoy->trunk;
    block_project(pass, layer, trunk->residual);
    for (Lane *lane = convoy->lanes; lane < convoy->end; lane++)
        if (lane != trunk && lane->first_layer == layer->index) {
            pass->device->ops.convert(pass->device, lane->residual, trunk->residual);
            block_finish(pass, layer, lane->arm, lane->residual, first_row);
        }
    block_finish(pass, layer, trunk->arm, trunk->residual, first_row);
    for (Lane *lane = convoy->lanes; lane < convoy->end; lane++)
        if (lane != trunk && lane->first_layer < layer->index) {
            block_project(pass, layer, lane->residual);
            block_finish(pass, layer, lane->arm, lane->residual, first_row);
        }
}

// Of the window's work, this group does `share`, after `done`.
typedef struct {
    size_t held_bytes;
    double done, share;
} Standing;

static bool run_group(const Outcome *outcomes, Window window, Arms arms, Standing standing, GError **error) {
    Engine *engine = outcomes->engine;
    int layers = engine->model->config.layers;
    const int64_t starts[] = {0, window.context + window.scored};
    g_autofree Lane *lanes = g_new0(Lane, arms.count);
    g_auto(Pass) pass = pass_start(engine, (Batch){window.tokens, starts, 1}, false);
    Convoy convoy = {&pass, lanes, lanes + arms.count, lanes};
    for (int i = 0; i < arms.count; i++) {
        lanes[i] = lane_new(&pass, arms.each[i]);
        convoy.trunk = lanes[i].first_layer > convoy.trunk->first_layer ? &lanes[i] : convoy.trunk;
    }
    if (!pass_check(&pass, error))
        return false;

    pass_embed(&pass, convoy.trunk->residual);
    for (int layer = 0; layer < layers; layer++) {
        const LayerWeights *weights = engine_layer(engine, layer, false, error);
        if (!weights)
            return false;
        run_layer(&convoy, weights, layer == layers - 1 ? window.context : 0);
        engine_note_use(engine, standing.held_bytes + pass.arena.bytes);
        pass_report(&pass, standing.done + standing.share * (layer + 1) / (layers + 2));
    }
    const HeadWeights *head = engine_head(engine, false, error);
    if (!head)
        return false;
    engine_note_use(engine, standing.held_bytes + pass.arena.bytes);
    for (int i = 0; i < arms.count; i++) {
        Matrix residual = (lanes[i].first_layer < layers ? &lanes[i] : convoy.trunk)->residual;
        pass.device->ops.norm(pass.device, outcomes[i].normed, matrix_rows(residual, window.context, window.scored),
                              &head->norm);
    }
    return device_finish(pass.device, error);
}

ArmGroup forward_first_group(const Engine *engine, Window window, Arms arms, size_t held_bytes) {
    Engine counting = *engine;
    counting.only_counts = true;
    const int64_t starts[] = {0, window.context + window.scored};
    g_auto(Pass) pass = pass_start(&counting, (Batch){window.tokens, starts, 1}, false);
    ArmGroup group = {0};
    while (group.count < arms.count) {
        lane_new(&pass, arms.each[group.count]);
        if (group.count && held_bytes + pass.arena.bytes > engine_spare_bytes(engine))
            break;
        group = (ArmGroup){group.count + 1, held_bytes + pass.arena.bytes};
    }
    return group;
}

bool forward_window(Outcome *outcomes, Arena *arena, Engine *engine, Window window, Arms arms, GError **error) {
    for (int i = 0; i < arms.count; i++)
        outcomes[i] = (Outcome){engine, arena_matrix(arena, engine->type, window.scored, engine->model->config.width)};
    if (!arena_check(arena, "the scored positions", error))
        return false;
    for (int first = 0, count; first < arms.count; first += count) {
        count = forward_first_group(engine, window, arms_slice(arms, first, arms.count - first), arena->bytes).count;
        Standing standing = {arena->bytes, (double)first / arms.count, (double)count / arms.count};
        if (!run_group(outcomes + first, window, arms_slice(arms, first, count), standing, error))
            return false;
    }
    return true;
}
