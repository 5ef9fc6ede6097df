#include "pass/slots.h"

#include <malloc.h>
#include <omp.h>

#include "pass/placement.h"

typedef struct {
    char *blocks[COPY_COUNT];
    int part, copies; // the first so many copies of that part are there, or on their way
} Slot;

typedef struct {
    Engine *engine;
    Slot slot; // as it will be
    Copy first;
    bool fills;
    int threads;
    const char *failure;
} Load;

struct Slots {
    Placement (*parts)[COPY_COUNT];
    Slot *each;     // as many as parts, of which only the first may be used
    GBytes *shared; // holds all blocks; or NULL
    size_t held_bytes;
    GThread *reader; // runs `load`
    Load load;
};

Slots *slots_new(Engine *engine) {
    Slots *slots = g_new0(Slots, 1);
    slots->parts = g_malloc0_n(slots_part_count(engine), sizeof *slots->parts);
    slots->each = g_new0(Slot, slots_part_count(engine));
    for (int part = 0; part < slots_part_count(engine); part++)
        for (Copy copy = 0; copy < COPY_COUNT; copy++)
            slots->parts[part][copy] = placement_make(engine, part, copy, NULL, false);
    return slots;
}

static void wait_for_reader(Slots *slots) {
    if (slots->reader)
        g_thread_join(g_steal_pointer(&slots->reader));
}

void slots_free(Engine *engine) {
    Slots *slots = engine->slots;
    wait_for_reader(slots);
    for (int slot = 0; slot < slots_part_count(engine) && !slots->shared; slot++)
        for (Copy copy = 0; copy < COPY_COUNT; copy++)
            engine->device->ops.release(engine->device, slots->each[slot].blocks[copy]);
    g_clear_pointer(&slots->shared, g_bytes_unref);
    g_free(slots->parts);
    g_free(slots->each);
    g_clear_pointer(&engine->slots, g_free);
    malloc_trim(0); // the next engine's blocks have other sizes, or are shared
}

static int slot_number(const Engine *engine, int part) {
    int fixed = engine_is_resident(engine) ? slots_part_count(engine) : engine->fixed_layers;
    return part < fixed ? part : fixed + (part - fixed) % (engine->keeping == KEEP_TWO ? 2 : 1);
}

static Slot *slot_of(const Engine *engine, int part) {
    return &engine->slots->each[slot_number(engine, part)];
}

static int planned_copies(const Engine *engine) {
    return engine->for_backward ? COPY_COUNT : 1;
}

// Enough for every part that takes a turn in the slot.
static size_t block_bytes(const Engine *engine, int slot, Copy copy) {
    size_t bytes = 0;
    for (int part = slot; part < slots_part_count(engine); part++)
        if (slot_number(engine, part) == slot)
            bytes = MAX(bytes, engine->slots->parts[part][copy].bytes);
    return bytes;
}

size_t slots_part_bytes(const Engine *engine, int part) {
    size_t bytes = 0;
    for (int copy = 0; copy < planned_copies(engine); copy++)
        bytes += engine->slots->parts[part][copy].bytes;
    return bytes;
}

size_t slots_bytes(const Engine *engine) {
    size_t bytes = 0;
    for (int slot = 0; slot < slots_part_count(engine); slot++)
        for (int copy = 0; copy < planned_copies(engine); copy++)
            bytes += block_bytes(engine, slot, copy);
    return bytes;
}

size_t slots_held_bytes(const Engine *engine) {
    return engine->slots->held_bytes;
}

size_t slots_staging_bytes(const Engine *engine) {
    size_t bytes = 0;
    for (int part = 0; part < slots_part_count(engine); part++)
        bytes = MAX(bytes, engine->slots->parts[part][COPY_FORWARD].staging_bytes);
    return bytes;
}

static bool is_held(const Engine *engine, int part, int copies) {
    return slot_of(engine, part)->part == part && slot_of(engine, part)->copies >= copies;
}

static bool take_blocks(Engine *engine, int part, int copies, GError **error) {
    Slots *slots = engine->slots;
    Slot *slot = slot_of(engine, part);
    for (int copy = 0; copy < copies; copy++) {
        size_t bytes = block_bytes(engine, slot_number(engine, part), copy);
        if (slot->blocks[copy] || !bytes)
            continue;
        g_assert(!slots->shared);
        slot->blocks[copy] = engine->device->ops.allocate(engine->device, bytes);
        if (!slot->blocks[copy])
            return device_out_of_memory(engine->device, "a layer's weights", bytes, error);
        slots->held_bytes += bytes;
    }
    return true;
}

// Makes `slots->load` the one that brings the part.
static bool prepare_load(Engine *engine, int part, int copies, bool fills, GError **error) {
    Slots *slots = engine->slots;
    Slot *slot = slot_of(engine, part);
    wait_for_reader(slots);
    bool evicts = slot->copies && slot->part != part;
    // A GPU may not have run the ops that read the slot yet.
    if (!take_blocks(engine, part, copies, error) || (evicts && !device_finish(engine->device, error)))
        return false;
    Copy first = evicts ? COPY_FORWARD : (Copy)slot->copies;
    slot->part = part;
    slot->copies = copies;
    slots->load = (Load){engine, *slot, first, fills, omp_get_max_threads(), slots->load.failure};
    return true;
}

static void *run_load(void *context) {
    Load *load = context;
    omp_set_num_threads(load->threads); // a new thread would take all cores
    for (Copy copy = load->first; (int)copy < load->slot.copies && !load->failure; copy++)
        load->failure =
            placement_make(load->engine, load->slot.part, copy, load->slot.blocks[copy], load->fills).failure;
    return NULL;
}

static bool bring(Engine *engine, int part, int copies, bool fills, GError **error) {
    Slots *slots = engine->slots;
    if (!is_held(engine, part, copies)) {
        if (!prepare_load(engine, part, copies, fills, error))
            return false;
        run_load(&slots->load);
    } else if (slots->load.slot.part == part) {
        wait_for_reader(slots);
    }
    return slots->reader || !slots->load.failure ||
           fail_run(error, "%s failed: %s", engine->device->name, slots->load.failure);
}

// What goes wrong here is reported when the part is asked for.
static void read_ahead(Engine *engine, int current, int next, int copies) {
    if (slot_of(engine, next) == slot_of(engine, current) || is_held(engine, next, copies))
        return;
    g_autoptr(GError) later = NULL;
    wait_for_reader(engine->slots);
    if (!engine->slots->load.failure && prepare_load(engine, next, copies, true, &later))
        engine->slots->reader = g_thread_new("reader", run_load, &engine->slots->load);
}

// A pass has taken its buffers and its rows of the embedding by now.
static void tidy_host_memory(const Engine *engine) {
    checkpoint_let_go(engine->model->checkpoint, engine->model->embedding.data, matrix_bytes(engine->model->embedding));
    malloc_trim(0);
}

bool slots_fetch(Engine *engine, int part, bool backward, GError **error) {
    int copies = backward ? COPY_COUNT : 1;
    if (part == 0 && !engine_is_resident(engine))
        tidy_host_memory(engine);
    if (!bring(engine, part, copies, true, error))
        return false;
    // After the head of a forward pass comes the next pass.
    read_ahead(engine, part, backward ? MAX(part - 1, 0) : (part + 1) % slots_part_count(engine), copies);
    return true;
}

void slots_use_memory(Engine *engine, GBytes *memory) {
    Slots *slots = engine->slots;
    char *place = (char *)g_bytes_get_data(memory, NULL);
    for (int part = 0; part < slots_part_count(engine); part++)
        for (int copy = 0; copy < planned_copies(engine); copy++) {
            slots->each[part].blocks[copy] = place;
            place += slots->parts[part][copy].bytes;
        }
    slots->shared = g_bytes_ref(memory);
    slots->held_bytes = engine_planned_weight_bytes(engine);
}

bool slots_settle(Engine *engine, int part, bool fills, GError **error) {
    return bring(engine, part, planned_copies(engine), fills, error);
}

void *slots_block(const Engine *engine, int part) {
    return slot_of(engine, part)->blocks[COPY_FORWARD];
}
