#include "pass/decoder.h"

#include "pass/block.h"

struct Decoder {
    Engine *engine;
    const Arm *arm;
    Arena arena;
    int sequences, running; // the first so many have been started and not dropped
    History *histories;
    Pass step;                       // one row for each running sequence, once they have stepped
    Matrix residual, normed, logits; // a row for each sequence
    int64_t *starts;
    int32_t *host_positions, *positions;
    float *host_logits;
    int64_t state_bytes;
};

static void add_states(Decoder *decoder, History *history) {
    const ModelConfig *config = &decoder->engine->model->config;
    size_t bytes = delta_state_floats(&config->delta) * sizeof(float);
    history->delta_states = arena_on_host(&decoder->arena, config->layers * sizeof *history->delta_states);
    for (int layer = 0; layer < config->layers; layer++)
        if (!config_layer_is_cached(config, layer))
            history->delta_states[layer] = arena_allocate(&decoder->arena, bytes);
    decoder->state_bytes = (int64_t)bytes * (config->layers - config->cached_count);
}

Decoder *decoder_new_many(Engine *engine, const Arm *arm, int sequences, int64_t capacity, GError **error) {
    const ModelConfig *config = &engine->model->config;
    g_autoptr(Decoder) decoder = g_new(Decoder, 1);
    *decoder = (Decoder){.engine = engine, .arm = arm, .arena = arena_new(engine->device), .sequences = sequences};
    Arena *arena = &decoder->arena;
    decoder->histories = arena_on_host(arena, sequences * sizeof *decoder->histories);
    decoder->starts = arena_on_host(arena, (sequences + 1) * sizeof *decoder->starts);
    decoder->host_positions = arena_on_host(arena, sequences * sizeof *decoder->host_positions);
    decoder->positions = arena_allocate(arena, sequences * sizeof *decoder->positions);
    decoder->residual = arena_matrix(arena, TYPE_F32, sequences, config->width);
    decoder->normed = arena_matrix(arena, engine->type, sequences, config->width);
    decoder->logits = arena_matrix(arena, TYPE_F32, sequences, round_up(config->vocabulary, 8));
    decoder->host_logits = arena_on_host(arena, matrix_bytes(decoder->logits));
    Absorption absorption = config_has_latent(config) ? absorption_new(arena, engine) : (Absorption){0};
    for (int i = 0; i < sequences; i++) {
        History *history = &decoder->histories[i];
        decoder->starts[i + 1] = i + 1;
        history->absorption = absorption;
        add_states(decoder, history);
        history->cache = packed_cache_new(engine->device, arm, engine->type, capacity, error);
        if (!history->cache)
            return NULL;
    }
    return arena_check(arena, "decoding", error) ? g_steal_pointer(&decoder) : NULL;
}

size_t decoder_bytes(const Engine *engine, const Arm *arm, int64_t capacity) {
    const ModelConfig *config = arm->config;
    size_t states = delta_state_floats(&config->delta) * sizeof(float) * (config->layers - config->cached_count);
    size_t expansions = config_has_latent(config)
                            ? (size_t)config->layers * config->heads * side_width(config, SIDE_VALUES) *
                                  (config->latent.plain_size + config->latent.value_size) * type_bytes(engine->type)
                            : 0;
    return packed_cache_planned_bytes(arm, engine->type, capacity) + states + expansions;
}

void decoder_free(Decoder *decoder) {
    if (!decoder)
        return;
    pass_clear(&decoder->step);
    for (int i = 0; i < decoder->sequences; i++)
        packed_cache_free(decoder->histories[i].cache);
    arena_clear(&decoder->arena);
    g_free(decoder);
}

// From each sample's last row.
static bool predict(Decoder *decoder, Batch batch, Matrix residual, GError **error) {
    Device *device = decoder->engine->device;
    const HeadWeights *head = engine_head(decoder->engine, false, error);
    if (!head)
        return false;
    Matrix normed = matrix_rows(decoder->normed, 0, batch.count), logits = matrix_rows(decoder->logits, 0, batch.count);
    for (int64_t i = 0; i < batch.count; i++)
        device->ops.norm(device, matrix_rows(normed, i, 1),
                         matrix_rows(residual, batch.starts[i + 1] - batch.starts[0] - 1, 1), &head->norm);
    for (int tile = 0; tile < head->tile_count; tile++)
        linear_apply(device, matrix_cols(logits, tile * device->chunk_vocabulary, head->tiles[tile].weights.outputs),
                     normed, &head->tiles[tile], false);
    device->ops.download(device, decoder->host_logits, logits.data, matrix_bytes(logits));
    return device_finish(device, error);
}

// A failure leaves no sequence to go on with.
static bool advance(Decoder *decoder, Pass *pass, DeviceArm arm, Matrix residual, GError **error) {
    Batch batch = pass->batch;
    int layers = pass->config->layers;
    decoder->running = 0;
    pass->history = decoder->histories;
    pass_embed(pass, residual);
    for (int layer = 0; layer < layers; layer++) {
        const LayerWeights *weights = engine_layer(decoder->engine, layer, false, error);
        if (!weights)
            return false;
        block_project(pass, weights, residual);
        block_finish(pass, weights, arm, residual, layer == layers - 1 ? batch_length(batch, 0) - 1 : 0);
    }
    for (; decoder->running < batch.count; decoder->running++)
        decoder->histories[decoder->running].length += batch_length(batch, decoder->running);
    return predict(decoder, batch, residual, error);
}

static bool check_tokens(const Decoder *decoder, Batch batch, GError **error) {
    int64_t capacity = packed_cache_capacity(decoder->histories->cache);
    if (!config_check_tokens(decoder->arm->config, batch_sample(batch, 0), batch.starts[batch.count] - batch.starts[0],
                             error))
        return false;
    for (int64_t i = 0; i < batch.count; i++)
        if (decoder->histories[i].length + batch_length(batch, i) > capacity)
            return fail_run(error, "the cache has room for only %" G_GINT64_FORMAT " tokens", capacity);
    return true;
}

bool decoder_prefill_many(Decoder *decoder, Batch prompts, GError **error) {
    g_assert(prompts.count > 0 && prompts.count <= decoder->sequences);
    decoder->running = 0;
    for (int64_t i = 0; i < prompts.count; i++) {
        if (batch_length(prompts, i) < 1)
            return fail_input(error, "a prompt must have at least one token");
        decoder->histories[i].length = 0;
        packed_cache_empty(decoder->histories[i].cache);
    }
    if (!check_tokens(decoder, prompts, error))
        return false;
    g_auto(Pass) pass = pass_start(decoder->engine, prompts, false);
    DeviceArm arm = storage_add_arm(&pass, decoder->arm);
    Matrix residual = pass_new_residual(&pass);
    return pass_check(&pass, error) && advance(decoder, &pass, arm, residual, error);
}

bool decoder_step_many(Decoder *decoder, const int32_t *tokens, GError **error) {
    Batch batch = {tokens, decoder->starts, decoder->running};
    Pass *step = &decoder->step;
    if (!batch.count)
        return fail_run(error, "no sequence has been started");
    if (!check_tokens(decoder, batch, error))
        return false;
    if (step->rows != batch.count) {
        pass_clear(step);
        *step = pass_start(decoder->engine, batch, false);
        step->rope_table = packed_cache_rope_table(decoder->histories->cache);
        step->positions = decoder->positions;
    }
    if (!arena_check(&step->arena, "decoding", error))
        return false;
    step->batch = batch;
    for (int i = 0; i < decoder->running; i++)
        decoder->host_positions[i] = (int32_t)decoder->histories[i].length;
    step->device->ops.upload(step->device, decoder->positions, decoder->host_positions,
                             batch.count * sizeof *decoder->positions);
    return advance(decoder, step, (DeviceArm){.arm = decoder->arm}, matrix_rows(decoder->residual, 0, batch.count),
                   error);
}

void decoder_drop(Decoder *decoder, int sequence) {
    History dropped = decoder->histories[sequence];
    decoder->histories[sequence] = decoder->histories[--decoder->running];
    decoder->histories[decoder->running] = dropped;
}

const float *decoder_logits_of(const Decoder *decoder, int sequence) {
    return decoder->host_logits + sequence * decoder->logits.cols;
}

const PackedCache *decoder_cache(const Decoder *decoder) {
    return decoder->histories->cache;
}

int64_t decoder_state_bytes(const Decoder *decoder) {
    return decoder->state_bytes;
}
