// All that a run will write, gathered in memory. Every rank builds the same.
#pragma once

#include "base/json.h"

typedef enum { ELEMENT_F32, ELEMENT_F64, ELEMENT_I32, ELEMENT_TEXT } Element;

enum { DIMENSIONS_MAX = 5 };

typedef struct {
    const char *name; // NULL after the last
    int64_t size;
} Dimension;

typedef struct {
    char *path;
    const char *units;
    Element element;
    size_t element_bytes;
    Dimension dimensions[DIMENSIONS_MAX + 1];
    void *data;
} Dataset;

typedef struct {
    json_t *summary;
    GArray *datasets;  // of Dataset, for results.h5
    GHashTable *files; // other files' GBytes by their names
    bool is_streamed;  // a ResultsStream has begun results.h5
} Results;

Results results_new(void);
void results_clear(Results *results);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Results, results_clear)

#define DIMENSIONS(...) ((const Dimension[DIMENSIONS_MAX + 1]){__VA_ARGS__})

// Gives the dataset's values, for the caller to fill.
void *results_add_numbers(Results *results, const char *path, Element element, const char *units,
                          const Dimension *dimensions);
void results_add_texts(Results *results, const char *path, const char *dimension, const GPtrArray *texts);

// Both take over their last argument.
void results_add_file(Results *results, const char *name, GBytes *content);
void results_add_json(Results *results, const char *name, json_t *value);

// NULL if there is none.
const Dataset *results_find(const Results *results, const char *group, const char *name);

size_t dataset_bytes(const Dataset *dataset);
