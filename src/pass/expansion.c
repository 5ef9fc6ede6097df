#include "pass/expansion.h"

Expansion expansion_new(Arena *arena, const Engine *engine, int64_t rows, int64_t chunk_rows) {
    static const float zeros[HEAD_SIZE_MAX];
    const ModelConfig *config = &engine->model->config;
    int64_t heads = config->heads, cols = heads * config_query_size(config);
    g_autofree int32_t *token_rows = g_new(int32_t, chunk_rows *heads);
    for (int64_t i = 0; i < chunk_rows * heads; i++)
        token_rows[i] = (int32_t)(i / heads);
    return (Expansion){.device = engine->device,
                       .config = config,
                       .keys = arena_matrix(arena, engine->type, rows, cols),
                       .values = arena_matrix(arena, engine->type, rows, cols),
                       .product = arena_matrix(arena, engine->type, chunk_rows,
                                               heads * (config->latent.plain_size + config->latent.value_size)),
                       .token_rows = arena_upload(arena, token_rows, chunk_rows * heads * sizeof *token_rows),
                       .zeros = arena_upload(arena, zeros, sizeof zeros)};
}

void expansion_add_recent(Expansion *expansion, Arena *arena) {
    Matrix keys = expansion->keys;
    if (expansion->recent_keys.rows)
        return;
    expansion->recent_keys = arena_matrix(arena, keys.type, keys.rows, keys.cols);
    expansion->recent_values = arena_matrix(arena, keys.type, keys.rows, keys.cols);
}

// Some values of every head, with a row for each token and head, so that one op moves them all.
static Matrix of_each_head(const Expansion *expansion, Matrix all, int64_t first, int64_t count) {
    int64_t heads = expansion->config->heads;
    return matrix_cols(matrix_dense(all.data, all.type, all.rows * heads, all.cols / heads), first, count);
}

static Matrix plain_part(const Expansion *expansion, Matrix keys_or_product) {
    return of_each_head(expansion, keys_or_product, 0, expansion->config->latent.plain_size);
}

static Matrix rotary_part(const Expansion *expansion, Matrix keys) {
    return of_each_head(expansion, keys, expansion->config->latent.plain_size, expansion->config->head_size);
}

static Matrix value_part(const Expansion *expansion, Matrix values) {
    return of_each_head(expansion, values, 0, expansion->config->latent.value_size);
}

static Matrix product_values_part(const Expansion *expansion, Matrix product) {
    return of_each_head(expansion, product, expansion->config->latent.plain_size, expansion->config->latent.value_size);
}

static void fill_padded(const Expansion *expansion, Matrix padded, Matrix value_rows) {
    Device *device = expansion->device;
    Matrix padding =
        of_each_head(expansion, padded, value_rows.cols, config_query_size(expansion->config) - value_rows.cols);
    device->ops.convert(device, value_part(expansion, padded), value_rows);
    if (padding.cols)
        device->ops.convert(device, padding, (Matrix){expansion->zeros, TYPE_F32, padding.rows, padding.cols, 0});
}

void expansion_pad(const Expansion *expansion, Matrix padded, Matrix values) {
    fill_padded(expansion, padded, value_part(expansion, values));
}

void expansion_unpad(const Expansion *expansion, Matrix values, Matrix padded) {
    expansion->device->ops.convert(expansion->device, value_part(expansion, values), value_part(expansion, padded));
}

// Keys and values, or a rotary key and a latent in their places.
typedef struct {
    Matrix keys, values;
} Pair;

static Pair pair_rows(Pair pair, int64_t first, int64_t count) {
    return (Pair){matrix_rows(pair.keys, first, count), matrix_rows(pair.values, first, count)};
}

static Pair expand(const Expansion *expansion, Pair room, Pair cached, const Linear *weights) {
    Device *device = expansion->device;
    for (int64_t first = 0, rows = cached.keys.rows; first < rows; first += expansion->product.rows) {
        Matrix product = matrix_rows(expansion->product, 0, MIN(expansion->product.rows, rows - first));
        Pair out = pair_rows(room, first, product.rows), in = pair_rows(cached, first, product.rows);
        linear_apply(device, product, in.values, weights, false);
        device->ops.convert(device, plain_part(expansion, out.keys), plain_part(expansion, product));
        device->ops.gather(device, rotary_part(expansion, out.keys), in.keys, expansion->token_rows);
        fill_padded(expansion, out.values, product_values_part(expansion, product));
    }
    return pair_rows(room, 0, cached.keys.rows);
}

void expansion_apply(const Expansion *expansion, Attention *call, const Linear *weights) {
    Pair far = expand(expansion, (Pair){expansion->keys, expansion->values}, (Pair){call->keys, call->values}, weights);
    Pair near = call->recent ? expand(expansion, (Pair){expansion->recent_keys, expansion->recent_values},
                                      (Pair){call->recent_keys, call->recent_values}, weights)
                             : far;
    call->keys = far.keys;
    call->values = far.values;
    call->recent_keys = near.keys;
    call->recent_values = near.values;
}

static void fold(const Expansion *expansion, Pair cached, Pair of_heads, const Linear *weights) {
    Device *device = expansion->device;
    for (int64_t first = 0, rows = cached.keys.rows; first < rows; first += expansion->product.rows) {
        Matrix product = matrix_rows(expansion->product, 0, MIN(expansion->product.rows, rows - first));
        Pair out = pair_rows(cached, first, product.rows), in = pair_rows(of_heads, first, product.rows);
        device->ops.convert(device, plain_part(expansion, product), plain_part(expansion, in.keys));
        device->ops.convert(device, product_values_part(expansion, product), value_part(expansion, in.values));
        device->ops.matmul(device, out.values, product, &weights->transposed, NULL, false);
        device->ops.add_rows(
            device,
            &(RowSum){.out = out.keys, .in = rotary_part(expansion, in.keys), .terms = expansion->config->heads});
    }
}

void expansion_backward(const Expansion *expansion, const AttentionGradients *cached,
                        const AttentionGradients *of_heads, const Linear *weights) {
    fold(expansion, (Pair){cached->keys, cached->values}, (Pair){of_heads->keys, of_heads->values}, weights);
    fold(expansion, (Pair){cached->far_keys, cached->far_values}, (Pair){of_heads->far_keys, of_heads->far_values},
         weights);
}
