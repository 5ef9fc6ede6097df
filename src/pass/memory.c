#include "pass/memory.h"

#include "pass/capture.h"
#include "pass/probes.h"
#include "pass/two_halves.h"

// Chunks stay multiples of this, so that a DeltaNet's own chunks begin at the same positions.
enum { CHUNK_ROWS_MIN = 64 };

static size_t fit_bytes(const Engine *engine, const Workload *workload) {
    if (workload->fit_rows == 0)
        return 0;
    if (workload->fits_backwards)
        return capture_least_bytes(engine, workload->fit_rows);
    return forward_first_group(engine, (Window){NULL, workload->fit_rows, 0}, arms_slice(workload->arms, 0, 1), 0)
        .bytes;
}

static MemoryPlan measure(const Engine *engine, const Workload *workload) {
    Arms arms = workload->arms;
    if (workload->window.scored == 0) {
        size_t bytes = engine->model->config.family->has_encoder
                           ? workload->held_bytes + two_halves_bytes(engine, workload->window.context)
                           : forward_first_group(engine, workload->window, arms, workload->held_bytes).bytes;
        return (MemoryPlan){bytes <= engine_spare_bytes(engine), engine_planned_weight_bytes(engine), bytes, 1};
    }
    size_t outcome_bytes = workload->held_bytes + arms.count * forward_outcome_bytes(engine, workload->window);
    size_t bytes = MAX(outcome_bytes + score_bytes(engine, workload->window, arms.count), fit_bytes(engine, workload));
    if (engine->type != TYPE_F32)
        bytes = MAX(bytes, probe_rounding_bytes(engine, workload->probe));
    int together = 0;
    for (int first = 0; first < arms.count;) {
        ArmGroup group =
            forward_first_group(engine, workload->window, arms_slice(arms, first, arms.count - first), outcome_bytes);
        bytes = MAX(bytes, group.bytes);
        together = MAX(together, group.count);
        first += group.count;
    }
    return (MemoryPlan){bytes <= engine_spare_bytes(engine), engine_planned_weight_bytes(engine), bytes, together};
}

// A GPU that streams waits for the bus, so each layer that stays saves its share of the time. On a CPU those layers
// would push the checkpoint out of the page cache.
static MemoryPlan fix_layers(Engine *engine, const Workload *workload, MemoryPlan plan) {
    while (engine->fixed_layers < engine->model->config.layers) {
        engine->fixed_layers++;
        MemoryPlan next = measure(engine, workload);
        if (!next.fits || !engine_weights_fit(engine) || next.arms_together < plan.arms_together) {
            engine->fixed_layers--;
            break;
        }
        plan = next;
    }
    return plan;
}

// Smaller chunks come last: on a GPU they alone can change a result's last bits.
MemoryPlan memory_plan(Engine *engine, const Workload *workload) {
    if (workload->window.scored == 0) // one pass needs each layer once
        engine->keeping = MAX(engine->keeping, KEEP_TWO);
    MemoryPlan plan = measure(engine, workload);
    while (!plan.fits && (engine->keeping != KEEP_ONE || engine->chunk_rows > CHUNK_ROWS_MIN)) {
        if (engine->keeping == KEEP_ONE)
            engine->chunk_rows = round_up(engine->chunk_rows / 2, CHUNK_ROWS_MIN);
        else
            engine->keeping++;
        plan = measure(engine, workload);
    }
    bool gains = engine->device->is_gpu && engine->keeping == KEEP_TWO && workload->window.scored > 0;
    return gains ? fix_layers(engine, workload, plan) : plan;
}
