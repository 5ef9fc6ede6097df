// A bounded sample of one cell's vectors with their gradients, by priority sampling on |gradient|^2. What it holds
// depends only on what was offered, not on the order, so ranks can sample apart and merge.
#pragma once

#include <glib.h>

#include "base/matrix.h"
#include "journal/journal.h"

// A table has two matrices of head size squared, so a sample's rows grow with the head size.
enum { SAMPLE_ROWS_PER_VALUE = 32 };

typedef struct {
    double priority, weight;
    int32_t window, position;
    float values[]; // the vector, then its gradient
} Record;

typedef struct {
    int size;
    unsigned capacity, count; // it holds one more than the capacity: the lowest sets the threshold
    char *records;
    Record **heap;
} Reservoir;

Reservoir reservoir_new(int size, int capacity);
void reservoir_clear(Reservoir *reservoir);

// Offers the rows from `first` on, with their gradients times `scale`. `key` is the draws' for this window and cell.
void reservoir_offer_rows(Reservoir *reservoir, Matrix vectors, Matrix gradients, double scale, int window,
                          int64_t first, uint64_t key);

// Of `records`, as another rank takes them.
size_t reservoir_bytes(const Reservoir *reservoir);
void reservoir_merge(Reservoir *reservoir, const void *records, size_t bytes);

// A level is a priority cut to its first bits: the exponent and eight of the fraction.
enum { LEVEL_BITS = 19 };

// [count], to be freed with g_free.
uint32_t *reservoir_levels(const Reservoir *reservoir);

// Leaves only the records of that level or above. Afterwards they can be sent, but nothing can be added.
void reservoir_thin(Reservoir *reservoir, uint32_t level);

// Appends a Part for each record of that window, and gives their bytes. Merged into any reservoir, they do what the
// window's rows would, provided that the rows which displaced the others also reach it.
size_t reservoir_list_window(const Reservoir *reservoir, int window, GArray *parts);

// In the order of the text. Gradients are rescaled so that sums of their squares are unbiased for all that was offered.
typedef struct {
    Matrix vectors, gradients; // f32 [count, size]
    int32_t *windows, *positions;
} CellSample;

CellSample reservoir_sample(const Reservoir *reservoir);
CellSample cell_sample_new(int64_t count, int size);
void cell_sample_clear(CellSample *sample);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(CellSample, cell_sample_clear)
