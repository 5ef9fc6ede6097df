#include "pass/capture.h"

#include "base/random.h"
#include "pass/block.h"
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

static bool prepare(Work *work, const Arm *arm, const Capture *capture, GError **error) {
    Pass *pass = &work->pass;
    int layers = pass->config->layers;
    work->arm = storage_add_arm(pass, arm);
    add_buffers(work, capture);
    work->host_vectors = work->host_gradients = pass->now.exact[SIDE_VALUES];
    work->host_vectors.data = arena_on_host(&pass->arena, matrix_bytes(work->host_vectors));
    work->host_gradients.data = arena_on_host(&pass->arena, matrix_bytes(work->host_gradients));
    Pass counting = *pass;
    counting.arena.exhausted = true;
    for (int layer = lowest_layer(pass) + 1; layer < layers; layer++)
        pass_new_activations(&counting, layer);
    // On a CPU, the caller's samples come out of the same memory.
    if (counting.arena.bytes > engine_spare_bytes(pass->engine) / 3 * 2)
        return pass_check(pass, error) &&
               spill_open(&work->inputs, layers * matrix_bytes(work->residual), capture->scratch, error);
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
    pass_embed(pass, work->residual);
    for (int layer = 0; layer < pass->config->layers; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        if (work->kept)
            pass->now = work->kept[layer];
        else if (layer >= lowest_layer(pass))
            pass->device->ops.download(pass->device, work->inputs.data + layer * bytes, work->residual.data, bytes);
        run_block(work, weights);
        pass_report(pass, 0.35 * (layer + 1) / pass->config->layers);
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

static void hand_over(Work *work, const Capture *capture, int layer, double gradient_scale) {
    Device *device = work->pass.device;
    const Matrix far[SIDE_COUNT] = {work->gradients.attention.far_keys, work->gradients.attention.far_values};
    for (Side side = 0; side < SIDE_COUNT; side++) {
        device->ops.download(device, work->host_vectors.data, work->pass.now.exact[side].data, matrix_bytes(far[side]));
        device->ops.download(device, work->host_gradients.data, far[side].data, matrix_bytes(far[side]));
        capture->take(capture->context, layer, side, pass_side_scratch(&work->pass, work->host_vectors, side),
                      pass_side_scratch(&work->pass, work->host_gradients, side), gradient_scale);
        spot_meter_side(&work->spot_meter, capture->spots, layer, side,
                        pass_side_scratch(&work->pass, work->host_vectors, side), &work->gradients.attention,
                        gradient_scale);
    }
}

static bool run_backward(Work *work, Price *prices, const Capture *capture, double gradient_scale, GError **error) {
    Pass *pass = &work->pass;
    size_t bytes = matrix_bytes(work->residual);
    for (int layers = pass->config->layers, layer = layers - 1; layer >= lowest_layer(pass); layer--) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, true, error);
        if (!weights)
            return false;
        if (work->kept) {
            pass->now = work->kept[layer];
        } else if (layer < layers - 1) {
            pass->device->ops.upload(pass->device, work->residual.data, work->inputs.data + layer * bytes, bytes);
            run_block(work, weights);
        }
        block_finish_backward(pass, weights, work->arm, &work->gradients);
        if (config_layer_is_cached(pass->config, layer)) {
            meter_layer(&work->meter, prices, layer, &work->gradients.attention, capture->spared.sinks);
            hand_over(work, capture, layer, gradient_scale);
        }
        if (layer > lowest_layer(pass))
            block_project_backward(pass, weights, &work->gradients);
        pass_report(pass, 1 - 0.5 * layer / layers);
    }
    return device_finish(pass->device, error);
}

bool capture_window(Price *prices, Engine *engine, Window window, const Capture *capture, GError **error) {
    const int64_t starts[] = {0, window.context + window.scored};
    g_autoptr(Arm) arm = arm_reference(&engine->model->config);
    arm->spared = capture->spared;
    g_auto(Work) work = {.pass = pass_start(engine, (Batch){window.tokens, starts, 1}, true)};
    double gradient_scale = 1 / (PROBE_SCALE * sqrt((double)window.scored));
    if (!prepare(&work, arm, capture, error) || !run_forward(&work, error) ||
        !probe_output(&work, window.context, error) || !run_backward(&work, prices, capture, gradient_scale, error))
        return false;
    for (Price *price = prices; price < prices + cell_count(work.pass.config) * capture->format_count; price++) {
        price->kl *= gradient_scale * gradient_scale;
        price->kl_all_reads *= gradient_scale * gradient_scale;
    }
    return true;
}
