#include "analysis/reservoir.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"

static size_t record_bytes(const Reservoir *reservoir) {
    return sizeof(Record) + 2 * reservoir->size * sizeof(float);
}

static Record *record_at(const Reservoir *reservoir, unsigned index) {
    return (Record *)(reservoir->records + index * record_bytes(reservoir));
}

Reservoir reservoir_new(int size, int capacity) {
    return (Reservoir){.size = size, .capacity = capacity};
}

void reservoir_clear(Reservoir *reservoir) {
    g_clear_pointer(&reservoir->records, g_free);
    g_clear_pointer(&reservoir->heap, g_free);
    reservoir->count = 0;
}

// The record to fill, already in its place in the min-heap; or NULL if that priority is too low.
static Record *admit(Reservoir *reservoir, double priority) {
    if (reservoir->count == 0) {
        reservoir->records = g_malloc_n(reservoir->capacity + 1, record_bytes(reservoir));
        reservoir->heap = g_new0(Record *, reservoir->capacity + 1);
    }
    Record **heap = reservoir->heap, *record;
    unsigned place = 0;
    if (reservoir->count <= reservoir->capacity) {
        record = record_at(reservoir, reservoir->count);
        for (place = reservoir->count++; place > 0 && heap[(place - 1) / 2]->priority > priority;
             place = (place - 1) / 2)
            heap[place] = heap[(place - 1) / 2];
    } else {
        record = heap[0];
        if (priority <= record->priority)
            return NULL;
        for (unsigned child = 1; child < reservoir->count; place = child, child = 2 * child + 1) {
            child += child + 1 < reservoir->count && heap[child + 1]->priority < heap[child]->priority;
            if (heap[child]->priority >= priority)
                break;
            heap[place] = heap[child];
        }
    }
    record->priority = priority;
    return heap[place] = record;
}

void reservoir_offer_rows(Reservoir *reservoir, Matrix vectors, Matrix gradients, double scale, int window,
                          int64_t first, uint64_t key) {
    int size = reservoir->size;
    for (int64_t row = first; row < vectors.rows; row++) {
        const float *gradient = matrix_at(gradients, row, 0);
        double lanes[4] = {0};
        for (int i = 0; i < size; i += 4)
            for (int lane = 0; lane < 4; lane++)
                lanes[lane] += (double)gradient[i + lane] * gradient[i + lane];
        double weight = (lanes[0] + lanes[1] + lanes[2] + lanes[3]) * scale * scale;
        Record *record = weight > 0 ? admit(reservoir, weight / random_uniform(random_key(key, row))) : NULL;
        if (!record)
            continue;
        record->weight = weight;
        record->window = window;
        record->position = (int32_t)row;
        memcpy(record->values, matrix_at(vectors, row, 0), size * sizeof(float));
        for (int i = 0; i < size; i++)
            record->values[size + i] = gradient[i] * (float)scale;
    }
}

size_t reservoir_bytes(const Reservoir *reservoir) {
    return reservoir->count * record_bytes(reservoir);
}

void reservoir_merge(Reservoir *reservoir, const void *records, size_t bytes) {
    for (size_t offset = 0; offset + record_bytes(reservoir) <= bytes; offset += record_bytes(reservoir)) {
        Record offered; // a journal's bytes need not be aligned
        memcpy(&offered, (const char *)records + offset, sizeof offered);
        Record *record = MIN(offered.window, offered.position) >= 0 ? admit(reservoir, offered.priority) : NULL;
        if (record)
            memcpy(record, (const char *)records + offset, record_bytes(reservoir));
    }
}

// Positive doubles are ordered as their bits are.
static uint32_t level_of(const Record *record) {
    uint64_t bits;
    memcpy(&bits, &record->priority, sizeof bits);
    return (uint32_t)(bits >> (63 - LEVEL_BITS));
}

uint32_t *reservoir_levels(const Reservoir *reservoir) {
    uint32_t *levels = g_new(uint32_t, reservoir->count);
    for (unsigned i = 0; i < reservoir->count; i++)
        levels[i] = level_of(record_at(reservoir, i));
    return levels;
}

void reservoir_thin(Reservoir *reservoir, uint32_t level) {
    unsigned kept = 0;
    for (unsigned i = 0; i < reservoir->count; i++)
        if (level_of(record_at(reservoir, i)) >= level)
            memmove(record_at(reservoir, kept++), record_at(reservoir, i), record_bytes(reservoir));
    reservoir->count = kept;
}

size_t reservoir_list_window(const Reservoir *reservoir, int window, GArray *parts) {
    guint before = parts->len;
    for (unsigned i = 0; i < reservoir->count; i++)
        if (record_at(reservoir, i)->window == window)
            g_array_append_vals(parts, &(Part){record_at(reservoir, i), record_bytes(reservoir)}, 1);
    return (parts->len - before) * record_bytes(reservoir);
}

static int compare_places(const void *first, const void *second) {
    const Record *a = *(const Record *const *)first, *b = *(const Record *const *)second;
    return a->window != b->window ? a->window - b->window : a->position - b->position;
}

CellSample cell_sample_new(int64_t count, int size) {
    int64_t room = MAX(count, 1);
    return (CellSample){matrix_dense(g_new0(float, room *size), TYPE_F32, count, size),
                        matrix_dense(g_new0(float, room *size), TYPE_F32, count, size), g_new0(int32_t, room),
                        g_new0(int32_t, room)};
}

CellSample reservoir_sample(const Reservoir *reservoir) {
    int size = reservoir->size, count = MIN(reservoir->count, reservoir->capacity);
    CellSample sample = cell_sample_new(count, size);
    if (count == 0)
        return sample;
    bool full = reservoir->count > reservoir->capacity;
    double threshold = full ? reservoir->heap[0]->priority : 0;
    g_autofree const Record **sorted = g_memdup2(reservoir->heap + full, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_places);
    for (int row = 0; row < count; row++) {
        const Record *record = sorted[row];
        float factor = (float)sqrt(fmax(threshold / record->weight, 1)),
              *gradient = matrix_at(sample.gradients, row, 0);
        memcpy(matrix_at(sample.vectors, row, 0), record->values, size * sizeof(float));
        for (int i = 0; i < size; i++)
            gradient[i] = record->values[size + i] * factor;
        sample.windows[row] = record->window;
        sample.positions[row] = record->position;
    }
    return sample;
}

void cell_sample_clear(CellSample *sample) {
    g_free(sample->vectors.data);
    g_free(sample->gradients.data);
    g_free(sample->windows);
    g_free(sample->positions);
    *sample = (CellSample){0};
}
