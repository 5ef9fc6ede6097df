#include "output/results.h"

#include <string.h>

static void dataset_clear(void *dataset) {
    g_free(((Dataset *)dataset)->path);
    g_free(((Dataset *)dataset)->data);
}

Results results_new(void) {
    Results results = {.summary = json_object(),
                       .datasets = g_array_new(FALSE, FALSE, sizeof(Dataset)),
                       .files = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_bytes_unref)};
    g_array_set_clear_func(results.datasets, dataset_clear);
    return results;
}

void results_clear(Results *results) {
    g_clear_pointer(&results->summary, json_decref);
    g_clear_pointer(&results->datasets, g_array_unref);
    g_clear_pointer(&results->files, g_hash_table_unref);
}

size_t dataset_bytes(const Dataset *dataset) {
    size_t bytes = dataset->element_bytes;
    for (const Dimension *dimension = dataset->dimensions; dimension->name; dimension++)
        bytes *= dimension->size;
    return bytes;
}

const Dataset *results_find(const Results *results, const char *group, const char *name) {
    g_autofree char *path = g_strconcat(group, name, NULL);
    for (guint i = 0; i < results->datasets->len; i++)
        if (g_str_equal(g_array_index(results->datasets, Dataset, i).path, path))
            return &g_array_index(results->datasets, Dataset, i);
    return NULL;
}

static void *add(Results *results, const char *path, Dataset dataset, const Dimension *dimensions) {
    dataset.path = g_strdup(path);
    memcpy(dataset.dimensions, dimensions, sizeof dataset.dimensions);
    dataset.data = g_malloc0(dataset_bytes(&dataset));
    g_array_append_val(results->datasets, dataset);
    return dataset.data;
}

void *results_add_numbers(Results *results, const char *path, Element element, const char *units,
                          const Dimension *dimensions) {
    return add(results, path,
               (Dataset){.units = units, .element = element, .element_bytes = element == ELEMENT_F64 ? 8 : 4},
               dimensions);
}

// Of one fixed length: parallel HDF5 cannot write strings of varying length.
void results_add_texts(Results *results, const char *path, const char *dimension, const GPtrArray *texts) {
    size_t bytes = 1;
    for (guint i = 0; i < texts->len; i++)
        bytes = MAX(bytes, strlen(texts->pdata[i]) + 1);
    char *data = add(results, path, (Dataset){.element = ELEMENT_TEXT, .element_bytes = bytes},
                     DIMENSIONS({dimension, texts->len}));
    for (guint i = 0; i < texts->len; i++)
        g_strlcpy(data + i * bytes, texts->pdata[i], bytes);
}

void results_add_file(Results *results, const char *name, GBytes *content) {
    g_hash_table_insert(results->files, (char *)name, content);
}

void results_add_json(Results *results, const char *name, json_t *value) {
    char *text = json_file_text(value);
    results_add_file(results, name, g_bytes_new_take(text, strlen(text)));
    json_decref(value);
}
