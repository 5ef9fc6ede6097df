#include "pass/decoder.h"

#include "pass/block.h"

struct Decoder {
    Engine *engine;
    const Arm *arm;
    History history;
    int32_t token;
    Pass step; // its arena has all of the decoder's memory but the cache
    Matrix residual, logits;
    float *host_logits;
    int64_t state_bytes;
};

Decoder *decoder_new(Engine *engine, const Arm *arm, int64_t capacity, GError **error) {
    static const int64_t one_token[] = {0, 1};
    const ModelConfig *config = &engine->model->config;
    g_autoptr(Decoder) decoder = g_new(Decoder, 1);
    *decoder = (Decoder){.engine = engine, .arm = arm};
    History *history = &decoder->history;
    history->cache = packed_cache_new(engine->device, arm, engine->type, capacity, error);
    if (!history->cache)
        return NULL;
    decoder->step = pass_start(engine, (Batch){&decoder->token, one_token, 1}, false);
    decoder->step.history = history;
    decoder->step.rope_table = packed_cache_rope_table(history->cache);
    Arena *arena = &decoder->step.arena;
    decoder->residual = pass_new_residual(&decoder->step);
    decoder->logits = arena_matrix(arena, TYPE_F32, 1, round_up(config->vocabulary, 8));
    decoder->host_logits = arena_on_host(arena, matrix_bytes(decoder->logits));
    history->delta_states = arena_on_host(arena, config->layers * sizeof *history->delta_states);
    for (int layer = 0; layer < config->layers; layer++)
        if (!config_layer_is_cached(config, layer)) {
            size_t bytes = delta_state_floats(&config->delta) * sizeof(float);
            history->delta_states[layer] = arena_allocate(arena, bytes);
            decoder->state_bytes += (int64_t)bytes;
        }
    if (config_has_latent(config))
        history->absorption = absorption_new(arena, engine);
    return arena_check(arena, "decoding", error) ? g_steal_pointer(&decoder) : NULL;
}

void decoder_free(Decoder *decoder) {
    if (!decoder)
        return;
    pass_clear(&decoder->step);
    packed_cache_free(decoder->history.cache);
    g_free(decoder);
}

static bool predict(Decoder *decoder, Matrix last_row, GError **error) {
    Device *device = decoder->engine->device;
    const HeadWeights *head = engine_head(decoder->engine, false, error);
    if (!head)
        return false;
    device->ops.norm(device, decoder->step.normed, last_row, &head->norm);
    for (int tile = 0; tile < head->tile_count; tile++)
        linear_apply(device,
                     matrix_cols(decoder->logits, tile * device->chunk_vocabulary, head->tiles[tile].weights.outputs),
                     decoder->step.normed, &head->tiles[tile], false);
    device->ops.download(device, decoder->host_logits, decoder->logits.data, matrix_bytes(decoder->logits));
    return device_finish(device, error);
}

// A failure leaves no sequence to go on with.
static bool advance(Decoder *decoder, Pass *pass, DeviceArm arm, Matrix residual, GError **error) {
    History *history = &decoder->history;
    int layers = pass->config->layers;
    int64_t length = history->length + pass->rows;
    pass_embed(pass, residual);
    for (int layer = 0; layer < layers; layer++) {
        const LayerWeights *weights = engine_layer(decoder->engine, layer, false, error);
        if (!weights) {
            history->length = 0;
            return false;
        }
        block_project(pass, weights, residual);
        block_finish(pass, weights, arm, residual, layer == layers - 1 ? pass->rows - 1 : 0);
    }
    history->length = length;
    return predict(decoder, matrix_rows(residual, pass->rows - 1, 1), error);
}

static bool check_tokens(const Decoder *decoder, const int32_t *tokens, int64_t count, GError **error) {
    int64_t capacity = packed_cache_capacity(decoder->history.cache);
    int vocabulary = decoder->step.config->vocabulary;
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return fail_input(error,
                              "token id %d is outside the model's vocabulary of %d; is the tokenizer the model's?",
                              tokens[i], vocabulary);
    return decoder->history.length + count <= capacity ||
           fail_run(error, "the cache has room for only %" G_GINT64_FORMAT " tokens", capacity);
}

bool decoder_prefill(Decoder *decoder, const int32_t *tokens, int64_t count, GError **error) {
    decoder->history.length = 0;
    if (count < 1)
        return fail_input(error, "a prompt must have at least one token");
    if (!check_tokens(decoder, tokens, count, error))
        return false;
    packed_cache_empty(decoder->history.cache);
    const int64_t starts[] = {0, count};
    g_auto(Pass) pass = pass_start(decoder->engine, (Batch){tokens, starts, 1}, false);
    pass.history = &decoder->history;
    DeviceArm arm = storage_add_arm(&pass, decoder->arm);
    Matrix residual = pass_new_residual(&pass);
    return pass_check(&pass, error) && advance(decoder, &pass, arm, residual, error);
}

bool decoder_step(Decoder *decoder, int32_t token, GError **error) {
    if (!decoder->history.length)
        return fail_run(error, "no sequence has been started");
    if (!check_tokens(decoder, &token, 1, error))
        return false;
    decoder->token = token;
    decoder->step.positions = packed_cache_positions(decoder->history.cache) + decoder->history.length;
    return advance(decoder, &decoder->step, (DeviceArm){.arm = decoder->arm}, decoder->residual, error);
}

const float *decoder_logits(const Decoder *decoder) {
    return decoder->host_logits;
}

const PackedCache *decoder_cache(const Decoder *decoder) {
    return decoder->history.cache;
}

int64_t decoder_state_bytes(const Decoder *decoder) {
    return decoder->state_bytes;
}
