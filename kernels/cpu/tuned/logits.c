// The ops on rows of logits.
#include "kernels/cpu/tuned/path.h"

static const float ABSENT = -1e30f; // the logit of the lanes past a row's end

static Score score_row(const float *a, const float *r, int64_t count) {
    Floats max = splat(ABSENT), reference_max = max, sum = splat(0), reference_sum = sum, gap = sum;
    Ints best = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        Floats x = load_some(a + i, count - i, ABSENT);
        best = (Ints)choose(x > max, (Floats)(i + (Ints){0}), (Floats)best);
        max = maximum(x, max);
        reference_max = maximum(load_some(r + i, count - i, ABSENT), reference_max);
    }
    Score tile = {.max = lanes_max(max), .reference_max = lanes_max(reference_max), .best = (int32_t)count - 1};
    for (int lane = 0; lane < LANES; lane++)
        if (max[lane] == tile.max)
            tile.best = MIN(tile.best, best[lane] + lane);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load_some(a + i, count - i, ABSENT), y = load_some(r + i, count - i, ABSENT);
        Floats weight = exponential(y - tile.reference_max);
        sum += a == r ? weight : exponential(x - tile.max);
        reference_sum += weight;
        gap += weight * (y - x);
    }
    tile.sum = lanes_sum(sum);
    tile.reference_sum = lanes_sum(reference_sum);
    tile.gap = lanes_sum(gap);
    return tile;
}

static void score([[maybe_unused]] Device *device, Score *scores, Matrix logits, Matrix reference,
                  const int32_t *targets, int32_t first_token) {
    PARALLEL_ROWS(logits)
    for (int64_t row = 0; row < logits.rows; row++) {
        const float *a = matrix_at(logits, row, 0);
        score_add_tile(&scores[row], score_row(a, matrix_at(reference, row, 0), logits.cols), a, logits.cols,
                       targets[row], first_token);
    }
}

// The square root of exp(logit - max), with the token's sign.
INLINE Floats signed_root(const float *x, int64_t first, int64_t count, float max, uint32_t key) {
    Words tokens;
    for (int lane = 0; lane < LANES; lane++)
        tokens[lane] = lane;
    tokens += (uint32_t)first;
    return (Floats)((Words)exponential(0.5f * (load_some(x + first, count - first, ABSENT) - max)) |
                    PROBE_SIGN_BIT(key, tokens));
}

static void probe_row(Matrix out, const float *x, int64_t count, uint32_t key, float scale) {
    Floats maxima = splat(ABSENT);
    for (int64_t i = 0; i < count; i += LANES)
        maxima = maximum(load_some(x + i, count - i, ABSENT), maxima);
    float max = lanes_max(maxima);
    double sum = 0, signed_sum = 0;
    for (int64_t first = 0; first < count; first += PIECE) {
        Floats squares = splat(0), roots = splat(0);
        for (int64_t i = first; i < MIN(first + PIECE, count); i += LANES) {
            Floats root = signed_root(x, i, count, max, key);
            squares += root * root;
            roots += root;
        }
        sum += lanes_sum(squares);
        signed_sum += lanes_sum(roots);
    }
    float factor = (float)(scale / sqrt(sum)), share = (float)(signed_sum / sum);
    for (int64_t first = 0; first < out.cols; first += PIECE) {
        float piece[PIECE];
        int64_t known = MIN(PIECE, count - first), width = MIN(PIECE, out.cols - first);
        for (int64_t i = 0; i < known; i += LANES) {
            Floats root = signed_root(x, first + i, count, max, key);
            store(piece + i, factor * root * (1.0f - share * root));
        }
        memset(piece + known, 0, (width - known) * sizeof *piece);
        row_from_floats(matrix_at(out, 0, first), out.type, piece, width);
    }
}

static void probe([[maybe_unused]] Device *device, Matrix out, Matrix logits, const uint32_t *keys, float scale) {
    PARALLEL_ROWS(logits)
    for (int64_t row = 0; row < logits.rows; row++)
        probe_row(matrix_rows(out, row, 1), matrix_at(logits, row, 0), logits.cols, keys[row], scale);
}

void OF_PATH(install_logits)(Ops *ops) {
    ops->score = score;
    ops->probe = probe;
}
