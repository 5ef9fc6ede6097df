#include "pass/forward.h"

#include "base/log.h"
#include "journal/stop.h"
#include "pass/block.h"
#include "pass/bookmark.h"

enum { NO_FORK = -1 };

typedef struct {
    DeviceArm arm;
    int fork;    // the layer at whose input it copies the trunk's residual; until then it has none of its own
    Place start; // its step is the first layer that this run has to do
    JournalKey key;
    Matrix residual;
} Lane;

// Arms on their way together. The trunk is the one whose cache stays exact the longest.
typedef struct {
    Pass *pass;
    Window window;
    Lane *lanes, *end, *trunk;
    double started;
} Convoy;

static Lane lane_new(Pass *pass, const Arm *arm) {
    return (Lane){.arm = storage_add_arm(pass, arm), .fork = arm_first_layer(arm), .residual = pass_new_residual(pass)};
}

static Matrix scored_rows(const Convoy *convoy, const Lane *lane) {
    return matrix_rows(lane->residual, convoy->window.context, convoy->window.scored);
}

// After the last layer only the scored rows count.
static Bookmark bookmark_of(const Convoy *convoy, const Lane *lane, bool is_through) {
    return (Bookmark){journal_key(lane->key, "through", is_through),
                      convoy->pass->device,
                      {is_through ? scored_rows(convoy, lane) : lane->residual},
                      convoy->pass->config->layers};
}

// Gives the first layer that any lane has to do. Lanes are saved one by one, so that they can be grouped in any way.
static int start_lanes(Convoy *convoy) {
    for (Lane *lane = convoy->lanes; lane < convoy->end; lane++) {
        lane->start = bookmark_load(bookmark_of(convoy, lane, true), NULL);
        if (!lane->start.step)
            lane->start = bookmark_load(bookmark_of(convoy, lane, false), NULL);
    }
    int64_t first = convoy->trunk->start.step;
    for (Lane *lane = convoy->lanes; lane < convoy->end; lane++) {
        if (lane != convoy->trunk && !lane->start.step && lane->fork >= convoy->trunk->start.step)
            continue;
        lane->fork = NO_FORK;
        first = MIN(first, lane->start.step);
        if (!lane->start.step)
            pass_embed(convoy->pass, lane->residual);
    }
    return (int)first;
}

static bool runs_by_itself(const Lane *lane, int layer) {
    return lane->fork < layer && lane->start.step <= layer;
}

static void run_layer(Convoy *convoy, const LayerWeights *layer, int64_t first_row) {
    Pass *pass = convoy->pass;
    for (Lane *lane = convoy->lanes; lane < convoy->end; lane++) {
        if (!runs_by_itself(lane, layer->index))
            continue;
        block_project(pass, layer, lane->residual);
        for (Lane *forked = convoy->lanes; lane == convoy->trunk && forked < convoy->end; forked++)
            if (forked->fork == layer->index) {
                pass->device->ops.convert(pass->device, forked->residual, lane->residual);
                block_finish(pass, layer, forked->arm, forked->residual, first_row);
            }
        block_finish(pass, layer, lane->arm, lane->residual, first_row);
    }
}

static bool save_lanes(const Convoy *convoy, int layers_done, GError **error) {
    double seconds = (clock_seconds() - convoy->started) / (double)(convoy->end - convoy->lanes);
    bool is_through = layers_done == convoy->pass->config->layers;
    for (const Lane *lane = convoy->lanes; lane < convoy->end; lane++)
        if (lane->fork < layers_done && lane->start.step < layers_done &&
            !bookmark_save(bookmark_of(convoy, lane, is_through), (Place){layers_done, lane->start.seconds + seconds},
                           NULL, 0, error))
            return false;
    return journal_carry_on(error);
}

// Of the window's work, which began at `started`, this group does `share`, after `done`.
typedef struct {
    size_t held_bytes;
    double started, done, share;
} Standing;

static bool run_layers(Convoy *convoy, Standing standing, GError **error) {
    Pass *pass = convoy->pass;
    for (int layer = start_lanes(convoy), layers = pass->config->layers; layer < layers; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        bool is_last = layer == layers - 1;
        run_layer(convoy, weights, is_last ? convoy->window.context : 0);
        engine_note_use(pass->engine, standing.held_bytes + pass->arena.bytes);
        pass_report(pass, standing.done + standing.share * (layer + 1) / (layers + 2));
        bool saves = convoy->trunk->key && (is_last ? journal_is_worth(standing.started) : journal_is_due());
        if (saves ? !save_lanes(convoy, layer + 1, error) : !convoy->trunk->key && !stop_check(error))
            return false;
    }
    return true;
}

static bool run_group(Outcome *outcomes, Window window, Arms arms, Standing standing, GError **error) {
    Engine *engine = outcomes->engine;
    const int64_t starts[] = {0, window.context + window.scored};
    g_autofree Lane *lanes = g_new0(Lane, arms.count);
    g_auto(Pass) pass = pass_start(engine, (Batch){window.tokens, starts, 1}, false);
    Convoy convoy = {&pass, window, lanes, lanes + arms.count, lanes, clock_seconds()};
    for (int i = 0; i < arms.count; i++) {
        lanes[i] = lane_new(&pass, arms.each[i]);
        lanes[i].key = arms.keys ? arms.keys[i] : 0;
        convoy.trunk = lanes[i].fork > convoy.trunk->fork ? &lanes[i] : convoy.trunk;
    }
    if (!pass_check(&pass, error) || !run_layers(&convoy, standing, error))
        return false;
    const HeadWeights *head = engine_head(engine, false, error);
    if (!head)
        return false;
    engine_note_use(engine, standing.held_bytes + pass.arena.bytes);
    for (int i = 0; i < arms.count; i++) {
        const Lane *lane = lanes[i].fork < pass.config->layers ? &lanes[i] : convoy.trunk;
        pass.device->ops.norm(pass.device, outcomes[i].normed, scored_rows(&convoy, lane), &head->norm);
        outcomes[i].earlier_seconds = lanes[i].start.seconds;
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
        outcomes[i] = (Outcome){
            .engine = engine, .normed = arena_matrix(arena, engine->type, window.scored, engine->model->config.width)};
    if (!arena_check(arena, "the scored positions", error))
        return false;
    double started = clock_seconds();
    for (int first = 0, count; first < arms.count; first += count) {
        count = forward_first_group(engine, window, arms_slice(arms, first, arms.count - first), arena->bytes).count;
        Standing standing = {arena->bytes, started, (double)first / arms.count, (double)count / arms.count};
        if (!run_group(outcomes + first, window, arms_slice(arms, first, count), standing, error))
            return false;
    }
    return true;
}
