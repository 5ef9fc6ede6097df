#include "pass/engine.h"

#include "pass/slots.h"

Engine *engine_open(Device *device, const Model *model, NumberType type, size_t memory, bool for_backward) {
    Engine *engine = g_new(Engine, 1);
    int tile_count = (int)divide_up(model->head.rows, device->chunk_vocabulary);
    *engine = (Engine){.device = device,
                       .model = model,
                       .type = type,
                       .for_backward = for_backward,
                       .keeping = KEEP_ALL,
                       .chunk_rows = device->chunk_rows,
                       .layers = g_new0(LayerWeights, model->config.layers),
                       .head = {.tile_count = tile_count, .tiles = g_new0(Linear, tile_count)}};
    engine->slots = slots_new(engine);
    engine->weight_bytes = slots_bytes(engine);
    engine_set_memory(engine, memory, 1);
    return engine;
}

void engine_set_memory(Engine *engine, size_t memory, int sharers) {
    engine->memory = memory;
    engine->sharers = sharers;
    engine->keeping = KEEP_ALL;
    while (engine->keeping != KEEP_ONE && !engine_weights_fit(engine))
        engine->keeping++;
}

size_t engine_planned_weight_bytes(const Engine *engine) {
    return engine_is_resident(engine) ? (size_t)divide_up(engine->weight_bytes, engine->sharers) : slots_bytes(engine);
}

bool engine_weights_fit(const Engine *engine) {
    return engine_planned_weight_bytes(engine) <= engine->memory / 3 * 2;
}

// A twentieth is left for what is not counted: the allocator's rounding and the device's own scratch.
size_t engine_spare_bytes(const Engine *engine) {
    size_t usable = engine->memory - engine->memory / 20, weights = engine_planned_weight_bytes(engine);
    return usable - MIN(weights, usable);
}

Arena engine_new_arena(const Engine *engine) {
    Arena arena = arena_new(engine->device);
    arena.exhausted = engine->only_counts;
    return arena;
}

void engine_drop_tables(Engine *engine) {
    arena_clear(&engine->tables.arena);
    g_clear_pointer(&engine->tables.source, g_bytes_unref);
}

void engine_close(Engine *engine) {
    if (!engine)
        return;
    slots_free(engine);
    engine_drop_tables(engine);
    g_free(engine->head.tiles);
    g_free(engine->layers);
    g_free(engine);
}

const LayerWeights *engine_layer(Engine *engine, int layer, bool backward, GError **error) {
    return slots_fetch(engine, layer, backward, error) ? &engine->layers[layer] : NULL;
}

const HeadWeights *engine_head(Engine *engine, bool backward, GError **error) {
    return slots_fetch(engine, engine->model->config.layers, backward, error) ? &engine->head : NULL;
}

void engine_note_use(Engine *engine, size_t activation_bytes) {
    size_t bytes = activation_bytes + slots_held_bytes(engine);
    engine->peak_bytes = MAX(engine->peak_bytes, bytes);
}
