// results.h5
#pragma once

#include "base/matrix.h"
#include "output/results.h"

// What this rank does before a failed write ends the job.
void results_file_before_abort(void (*tidy)(void *context), void *context);

// Begins the file on this rank alone, with datasets whose chunks are compressed already: parallel HDF5 would compress
// them itself, on one thread. results_file_write adds the rest. A failed write ends the job, since HDF5 cannot close
// the file after one.
typedef struct ResultsStream ResultsStream;

// `saved` is NULL for a new file. Otherwise the file goes back to that state, whatever a crash left of its metadata; or
// the answer is NULL.
ResultsStream *results_stream_open(const char *path, GVariant *saved);

// Waits for the disk, and gives a floating reference.
GVariant *results_stream_save(ResultsStream *stream);

// The chunks span the last two dimensions, and those that are never put read as zeros. `type` is f32 or f16.
void results_stream_add(ResultsStream *stream, const char *path, NumberType type, const char *units,
                        const Dimension *dimensions, int64_t chunk_rows, int64_t chunk_cols);

// `chunk` is from deflate_chunk.
void results_stream_put(ResultsStream *stream, const char *path, const int64_t corner[DIMENSIONS_MAX],
                        const GByteArray *chunk);
void results_stream_start_writeback(const ResultsStream *stream);

// Waits for the disk. Gives the file's size.
int64_t results_stream_close(ResultsStream *stream);

// Collective: each rank writes a slab of every dataset. `attributes` is an object of strings and integers, equal on
// all ranks. A failed write ends the job at once, since MPI-IO may hang after one.
void results_file_write(const char *path, const Results *results, json_t *attributes);

// Reads the file back on this rank alone. Open MPI's MPI-IO can report success for data that a full disk lost.
bool results_file_verify(const char *path, const Results *results, GError **error);

// On this rank alone: a dataset of numbers, which must have exactly `count`.
bool results_file_read(void *values, const char *path, const char *name, Element element, int64_t count,
                       GError **error);
