// What a tool runs on, from the arguments DEVICE MODEL_FOLDER TOKENS_FILE ARMS.
#pragma once

#include <stdio.h>

#include "cache/arm_list.h"
#include "kernels/devices.h"
#include "model/model.h"
#include "text/corpus.h"

typedef struct {
    Device *device;
    const Model *model;
    const int32_t *tokens;
    int64_t count;
    GPtrArray *arms; // `ref` first
    char **rest;     // of the arguments
} Subject;

static inline int subject_main(char **argv, bool (*run)(const Subject *subject, GError **error)) {
    g_autoptr(GError) error = NULL;
    g_autofree char *path = g_build_filename(argv[2], "config.json", NULL);
    ModelConfig config;
    g_autoptr(Model) model = config_read(&config, path, NULL, &error) ? model_open(argv[2], &config, &error) : NULL;
    g_autoptr(GArray) ids = model ? corpus_read_ids(argv[3], &error) : NULL;
    g_autoptr(GPtrArray) arms = ids ? arm_list_parse(argv[4], &config, &error) : NULL;
    Device *device = arms ? device_open(argv[1], 0, &error) : NULL;
    if (device) {
        run(&(Subject){device, model, (const int32_t *)ids->data, ids->len, arms, argv + 5}, &error);
        device->ops.close(device);
    }
    if (error)
        fprintf(stderr, "%s\n", error->message);
    return error ? error->code : 0;
}
