#include "pass/capture.h"

#include "base/random.h"
#include "pass/block.h"
#include "pass/bookmark.h"
#include "pass/spill.h"

// Lifts gradients clear of f16's subnormals. A power of two changes nothing in the other types.
static const float PROBE_SCALE = 64;

typedef struct {
    Pass pass;
    DeviceArm arm;
    Matrix residual;
    Gradients gradients;
    Meter meter;
    SpotMeter spot_meter;
    Matrix logits, logit_gradients; // some rows, by the padded vocabulary
    const uint32_t *keys;           // [rows]
    Matrix host_vectors, host_gradients;
    // Either every layer's activations stay, or each is computed again from its input.
    Activations *kept;
    Spill inputs;
    const Capture *capture;
    Price *prices; // the start of the result
    // A step is a layer forwards or, after all of those, backwards.
    int first_step, inputs_saved;
} Work;

static void work_clear(Work *work) {
    spill_clear(&work->inputs);
    pass_clear(&work->pass);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Work, work_clear)

static void add_head_buffers(Work *work, uint64_t key) {
    // A row's softmax needs all its logits, so the rows at a time are fewer the larger the vocabulary.
    enum { LOGITS_PER_CHUNK_ROW = 32768 };
    Pass *pass = &work->pass;
    int64_t cols = round_up(pass->config->vocabulary, 8);
    int64_t rows = CLAMP(pass->engine->chunk_rows * LOGITS_PER_CHUNK_ROW / cols, 1, pass->chunk_rows);
    work->logits = arena_matrix(&pass->arena, TYPE_F32, rows, cols);
    work->logit_gradients = arena_matrix(&pass->arena, pass->engine->type, rows, cols);
    g_autofree uint32_t *keys = g_new(uint32_t, pass->rows);
    for (int64_t position = 0; position < pass->rows; position++)
        keys[position] = (uint32_t)random_key(key, position);
    work->keys = arena_upload(&pass->arena, keys, pass->rows * sizeof *keys);
}

// No cell lies before it, so the backward pass ends there.
static int lowest_layer(const Pass *pass) {
    return pass->config->cached_layers[0];
}

static void add_buffers(Work *work, const Capture *capture) {
    Pass *pass = &work->pass;
    work->residual = pass_new_residual(pass);
    work->gradients = block_new_gradients(pass);
    work->meter = meter_new(pass, capture->formats, capture->format_count);
    work->spot_meter = spot_meter_new(pass, capture->shortlist, random_key(capture->key, UINT32_MAX));
    add_head_buffers(work, capture->key);
}

size_t capture_least_bytes(const Engine *engine, int64_t rows) {
    Engine counting = *engine;
    counting.only_counts = true;
    const int64_t starts[] = {0, rows};
    g_auto(Work) work = {.pass = pass_start(&counting, (Batch){NULL, starts, 1}, true)};
    add_buffers(&work, &(Capture){0});
    return work.pass.arena.bytes;
}

static size_t result_bytes(const Work *work) {
    return capture_result_bytes(work->pass.config, work->capture->format_count);
}

static Bookmark input_bookmark(const Work *work, int layer) {
    Bookmark mark = {journal_key(work->capture->draft_key, "input", layer), NULL, {work->residual}, 1};
    if (work->kept) {
        mark.device = work->pass.device;
        mark.carried[0] = work->kept[layer].inputs[BRANCH_MIXER];
    } else {
        mark.carried[0].data = work->inputs.data + layer * matrix_bytes(work->residual);
    }
    return mark;
}

static Bookmark step_bookmark(const Work *work, bool backwards) {
    return (Bookmark){journal_key(work->capture->draft_key, "backwards", backwards),
                      work->pass.device,
                      {backwards ? work->gradients.residual : work->residual},
                      2 * work->pass.config->layers};
}

// The layers below this one have been run forwards and not yet backwards.
static int end_of_open_layers(const Work *work, int steps_done) {
    return MIN(steps_done, 2 * work->pass.config->layers - steps_done);
}

static bool save_if_due(Work *work, int steps_done, GError **error) {
    if (!journal_is_due())
        return true;
    for (int layer = MAX(work->inputs_saved, lowest_layer(&work->pass)); layer < end_of_open_layers(work, steps_done);
         work->inputs_saved = ++layer)
        if (!bookmark_save(input_bookmark(work, layer), (Place){.step = 1}, NULL, 0, error))
            return false;
    g_autoptr(GArray) notes = g_array_new(FALSE, FALSE, sizeof(Part));
    g_array_append_vals(notes, &(Part){work->prices, result_bytes(work)}, 1);
    return work->capture->list_taken(work->capture->context, notes, error) &&
           bookmark_save(step_bookmark(work, steps_done > work->pass.config->layers), (Place){.step = steps_done},
                         (const Part *)notes->data, notes->len, error) &&
           journal_carry_on(error);
}

// Leaves the pass at its start if any input is missing.
static void resume(Work *work, int steps_done, GBytes *notes) {
    for (int layer = lowest_layer(&work->pass); layer < end_of_open_layers(work, steps_done); layer++)
        if (!bookmark_load(input_bookmark(work, layer), NULL).step)
            return;
    size_t bytes;
    const char *content = g_bytes_get_data(notes, &bytes);
    if (bytes < result_bytes(work))
        return;
    memcpy(work->prices, content, result_bytes(work));
    work->capture->take_back(work->capture->context, content + result_bytes(work), bytes - result_bytes(work));
    work->first_step = steps_done;
    work->inputs_saved = end_of_open_layers(work, steps_done);
}

static bool prepare(Work *work, const Arm *arm, GError **error) {
    Pass *pass = &work->pass;
    const Capture *capture = work->capture;
    int layers = pass->config->layers;
    work->arm = storage_add_arm(pass, arm);
    add_buffers(work, capture);
    work->host_vectors = work->host_gradients = pass->now.exact[SIDE_VALUES];
    work->host_vectors.data = arena_on_host(&pass->arena, matrix_bytes(work->host_vectors));
    work->host_gradients.data = arena_on_host(&pass->arena, matrix_bytes(work->host_gradients));
    if (!pass_check(pass, error))
        return false;
    g_autoptr(GBytes) notes = NULL;
    int steps_done = (int)bookmark_load(step_bookmark(work, true), &notes).step;
    if (!steps_done)
        steps_done = (int)bookmark_load(step_bookmark(work, false), &notes).step;
    Pass counting = *pass;
    counting.arena.exhausted = true;
    for (int layer = lowest_layer(pass) + 1; layer < layers; layer++)
        pass_new_activations(&counting, layer);
    // On a CPU, the caller's samples come out of the same memory.
    if (steps_done || counting.arena.bytes > engine_spare_bytes(pass->engine) / 3 * 2) {
        if (!spill_open(&work->inputs, layers * matrix_bytes(work->residual), capture->scratch, error))
            return false;
        if (steps_done)
            resume(work, steps_done, notes);
        return true;
    }
    work->kept = arena_on_host(&pass->arena, layers * sizeof *work->kept);
    for (int layer = 0; layer < layers; layer++)
        work->kept[layer] = layer > lowest_layer(pass) ? pass_new_activations(pass, layer) : pass->now;
    return pass_check(pass, error);
}

static void run_block(Work *work, const LayerWeights *weights) {
    block_project(&work->pass, weights, work->residual);
    block_finish(&work->pass, weights, work->arm, work->residual, 0);
}

static bool run_forward(Work *work, GError **error) {
    Pass *pass = &work->pass;
    size_t bytes = matrix_bytes(work->residual);
    if (work->first_step == 0)
        pass_embed(pass, work->residual);
    for (int layer = work->first_step; layer < pass->config->layers; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        if (work->kept)
            pass->now = work->kept[layer];
        else if (layer >= lowest_layer(pass))
            pass->device->ops.download(pass->device, work->inputs.data + layer * bytes, work->residual.data, bytes);
        run_block(work, weights);
        pass_report(pass, 0.35 * (layer + 1) / pass->config->layers);
        if (!save_if_due(work, layer + 1, error))
            return false;
    }
    return true;
}

static bool probe_output(Work *work, int64_t first_probed, GError **error) {
    Pass *pass = &work->pass;
    Device *device = pass->device;
    const HeadWeights *head = engine_head(pass->engine, true, error);
    if (!head)
        return false;
    g_autofree void *zeros = g_malloc0(matrix_bytes(matrix_rows(work->residual, 0, first_probed)));
    if (zeros)
        device->ops.upload(device, work->gradients.residual.data, zeros,
                           matrix_bytes(matrix_rows(work->residual, 0, first_probed)));
    for (int64_t first = first_probed; first < pass->rows; first += work->logits.rows) {
        int64_t rows = MIN(work->logits.rows, pass->rows - first), step = device->chunk_vocabulary;
        Matrix x = matrix_rows(work->residual, first, rows), normed = matrix_rows(pass->normed, 0, rows);
        Matrix logits = matrix_rows(work->logits, 0, rows), probes = matrix_rows(work->logit_gradients, 0, rows);
        Matrix normed_gradient = matrix_rows(work->gradients.normed, 0, rows);
        device->ops.norm(device, normed, x, &head->norm);
        for (int tile = 0; tile < head->tile_count; tile++)
            linear_apply(device, matrix_cols(logits, tile * step, head->tiles[tile].weights.outputs), normed,
                         &head->tiles[tile], false);
        device->ops.probe(device, probes, matrix_cols(logits, 0, pass->config->vocabulary), work->keys + first,
                          PROBE_SCALE);
        for (int tile = 0; tile < head->tile_count; tile++)
            device->ops.matmul(device, normed_gradient,
                               matrix_cols(probes, tile * step, head->tiles[tile].weights.outputs),
                               &head->tiles[tile].transposed, NULL, tile > 0);
        device->ops.norm_backward(device, matrix_rows(work->gradients.residual, first, rows), normed_gradient, x,
                                  &head->norm, false);
    }
    return true;
}

static void hand_over(Work *work, int layer, double gradient_scale) {
    const Capture *capture = work->capture;
    Spot *spots = (Spot *)(work->prices + cell_count(work->pass.config) * capture->format_count);
    Device *device = work->pass.device;
    const Matrix far[SIDE_COUNT] = {work->gradients.attention.far_keys, work->gradients.attention.far_values};
    for (Side side = 0; side < SIDE_COUNT; side++) {
        device->ops.download(device, work->host_vectors.data, work->pass.now.exact[side].data, matrix_bytes(far[side]));
        device->ops.download(device, work->host_gradients.data, far[side].data, matrix_bytes(far[side]));
        capture->take(capture->context, layer, side, pass_side_scratch(&work->pass, work->host_vectors, side),
                      pass_side_scratch(&work->pass, work->host_gradients, side), gradient_scale);
        spot_meter_side(&work->spot_meter, spots, layer, side, pass_side_scratch(&work->pass, work->host_vectors, side),
                        &work->gradients.attention, gradient_scale);
    }
}

static bool run_backward(Work *work, double gradient_scale, GError **error) {
    Pass *pass = &work->pass;
    size_t bytes = matrix_bytes(work->residual);
    int layers = pass->config->layers;
    for (int layer = end_of_open_layers(work, MAX(work->first_step, layers)) - 1; layer >= lowest_layer(pass);
         layer--) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, true, error);
        if (!weights)
            return false;
        if (work->kept) {
            pass->now = work->kept[layer];
        } else if (layer < layers - 1 || work->first_step >= layers) {
            pass->device->ops.upload(pass->device, work->residual.data, work->inputs.data + layer * bytes, bytes);
            run_block(work, weights);
        }
        block_finish_backward(pass, weights, work->arm, &work->gradients);
        if (config_layer_is_cached(pass->config, layer)) {
            meter_layer(&work->meter, work->prices, layer, &work->gradients.attention, work->capture->spared.sinks);
            hand_over(work, layer, gradient_scale);
        }
        if (layer > lowest_layer(pass))
            block_project_backward(pass, weights, &work->gradients);
        pass_report(pass, 1 - 0.5 * layer / layers);
        if (layer > lowest_layer(pass) && !save_if_due(work, 2 * layers - layer, error))
            return false;
    }
    return device_finish(pass->device, error);
}

bool capture_window(void *result, Engine *engine, Window window, const Capture *capture, GError **error) {
    Price *prices = result;
    const int64_t starts[] = {0, window.context + window.scored};
    g_autoptr(Arm) arm = arm_reference(&engine->model->config);
    arm->spared = capture->spared;
    g_auto(Work) work = {
        .pass = pass_start(engine, (Batch){window.tokens, starts, 1}, true), .capture = capture, .prices = prices};
    double gradient_scale = 1 / (PROBE_SCALE * sqrt((double)window.scored));
    if (!prepare(&work, arm, error) || !run_forward(&work, error) ||
        (work.first_step <= work.pass.config->layers && !probe_output(&work, window.context, error)) ||
        !run_backward(&work, gradient_scale, error))
        return false;
    for (Price *price = prices; price < prices + cell_count(work.pass.config) * capture->format_count; price++) {
        price->kl *= gradient_scale * gradient_scale;
        price->kl_all_reads *= gradient_scale * gradient_scale;
    }
    return true;
}
