#include "model/turn.h"

static Matrix columns_of(const ModelConfig *config, Matrix table, const Rotary *rotary) {
    return matrix_cols(table, rotary == &config->rotary ? 0 : config->rotary.size, rotary->size);
}

Matrix rope_table_new(const ModelConfig *config, int64_t positions) {
    int cols = config->rotary.size + config->local_rotary.size;
    Matrix table = matrix_dense(g_new(float, positions *cols), TYPE_F32, positions, cols);
    rotary_fill_table(&config->rotary, columns_of(config, table, &config->rotary));
    rotary_fill_table(&config->local_rotary, columns_of(config, table, &config->local_rotary));
    return table;
}

Rope rope_of(const ModelConfig *config, int layer, Matrix table, const int32_t *positions, Turn turn) {
    const Rotary *rotary =
        config->windows[layer] && config->local_rotary.size ? &config->local_rotary : &config->rotary;
    float factor = turn == TURN_VALUE_BACK ? 1 / (rotary->amplitude * rotary->amplitude) : 1;
    return (Rope){.table = columns_of(config, table, rotary),
                  .positions = positions,
                  .head_size = config->head_size,
                  .norm_epsilon = config->norm_epsilon,
                  .cosine_factor = factor,
                  .sine_factor = turn == TURN_FORWARD ? factor : -factor,
                  .interleaved = config_has_latent(config)};
}
