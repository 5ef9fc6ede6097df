// tool-logits DEVICE MODEL_FOLDER TOKENS_FILE WEIGHTS: writes the f32 logits of every position but the last to stdout.
#include <stdio.h>

#include "kernels/devices.h"
#include "pass/forward.h"
#include "pass/two_halves.h"
#include "text/corpus.h"

// Fills what forward_window does for a decoder alone.
static bool forward_halves(Outcome *outcome, Arena *arena, Engine *engine, Window window, GError **error) {
    g_auto(TwoHalves) pass = two_halves_start(engine, window.scored);
    if (!two_halves_run(&pass, window.tokens, 0, engine->model->config.layers, (Watcher){0}, error) ||
        !engine_head(engine, false, error))
        return false;
    outcome->normed = arena_matrix(arena, TYPE_F32, window.scored, pass.residual.cols);
    engine->device->ops.norm(engine->device, outcome->normed, pass.residual, &engine->head.norm);
    return device_finish(engine->device, error);
}

static bool write_logits(Device *device, const Model *model, const GArray *ids, GError **error) {
    g_autoptr(Engine) engine = engine_open(device, model, TYPE_F32, 0, false);
    g_autoptr(Arm) reference = arm_reference(&model->config);
    g_auto(Arena) arena = arena_new(device);
    Window window = {(const int32_t *)ids->data, 0, ids->len - 1};
    Outcome outcome;
    if (model->config.family->has_encoder
            ? !forward_halves(&outcome, &arena, engine, window, error)
            : !forward_window(&outcome, &arena, engine, window, arms_of((const Arm *[]){reference}, 1), error))
        return false;
    Matrix logits = arena_matrix(&arena, TYPE_F32, window.scored, round_up(model->config.vocabulary, 8));
    for (int tile = 0; tile < engine->head.tile_count; tile++) {
        const Weights *weights = &engine->head.tiles[tile].weights;
        device->ops.matmul(device, matrix_cols(logits, tile * device->chunk_vocabulary, weights->outputs),
                           outcome.normed, weights, NULL, false);
    }
    g_autofree float *row = g_new0(float, model->config.vocabulary);
    for (int64_t position = 0; position < window.scored; position++) {
        device->ops.download(device, row, matrix_at(logits, position, 0), model->config.vocabulary * sizeof *row);
        fwrite(row, sizeof *row, model->config.vocabulary, stdout);
    }
    return device_finish(device, error);
}

int main(int argc, char **argv) {
    if (argc != 5)
        return EXIT_BAD_INPUT;
    g_autoptr(GError) error = NULL;
    g_autofree char *path = config_path(argv[2]);
    ModelConfig config;
    g_autoptr(Model) model = config_read(&config, path, NULL, &error) ? model_open(argv[2], &config, &error) : NULL;
    g_autoptr(GArray) ids = model ? corpus_read_ids(argv[3], &error) : NULL;
    Device *device = ids ? device_open(argv[1], 0, &error) : NULL;
    if (device) {
        model->config.storage = weight_storage_named(argv[4]);
        write_logits(device, model, ids, &error);
        device->ops.close(device);
    }
    if (error)
        fprintf(stderr, "%s\n", error->message);
    return error ? error->code : 0;
}
