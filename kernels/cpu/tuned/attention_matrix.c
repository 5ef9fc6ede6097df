// Whole rows of attention, so here the keys lie in the vector lanes.
#include <omp.h>

#include "kernels/cpu/tuned/path.h"

#ifndef PAIRS
#include "kernels/cpu/tuned/blocks.h"

// A task takes this many queries through each panel of keys while that is in the cache.
enum { TASK_ROWS = 16 };

// Fills scores [row][key] for all panels that the rows read.
static void score_rows(Matrix scores, const AttentionMatrix *call, const TileRow *panels, int64_t first_row) {
    int head_size = (int)call->keys.cols;
    uint32_t queries[TASK_ROWS * HEAD_SIZE_MAX];
    for (int row = 0; row < TASK_ROWS; row++)
        vectors_load(queries + row * head_size, (Vectors){call->queries, head_size, 1, 0}, first_row + row);
    int64_t end = matrix_key_end(call, first_row + scores.rows - 1);
    for (int64_t panel = matrix_first_key(call, first_row) / TILE_COLS; panel * TILE_COLS < end; panel++) {
        TileRow dots[TASK_ROWS];
        for (int top = 0; top < TASK_ROWS; top += TILE_ROWS) {
            TileRow tile[TILE_ROWS];
            tile_dots(tile, queries, top, panels + panel * head_size, head_size);
            FOR_TILE(row, vector)
                dots[top + row][vector] = tile[row][vector];
        }
        for (int row = 0; row < scores.rows; row++)
            for (int vector = 0; vector < TILE_VECTORS; vector++)
                store(matrix_at(scores, row, panel * TILE_COLS + vector * LANES), dots[row][vector] * call->scale);
    }
}

// Turns the scores of the `count` keys that a row reads into weights. There is room for a vector more.
static SoftmaxSums weigh_row(float *scores, int64_t count, int64_t first_age) {
    store(scores + count, splat(-INFINITY));
    Floats highest = splat(-INFINITY), weights = splat(0), gaps = splat(0), distances = splat(0), ages;
    for (int64_t key = 0; key < count; key += LANES)
        highest = maximum(highest, load(scores + key));
    float max = lanes_max(highest);
    for (int lane = 0; lane < LANES; lane++)
        ages[lane] = (float)(first_age - lane);
    for (int64_t key = 0; key < count; key += LANES, ages -= LANES) {
        Floats gap = load(scores + key) - max;
        Ints negligible = gap < -44; // where the exponential stops falling
        Floats weight = choose(negligible, splat(0), exponential(gap));
        store(scores + key, weight);
        weights += weight;
        gaps += choose(negligible, splat(0), weight * gap);
        distances += weight * maximum(ages, -ages);
    }
    return (SoftmaxSums){lanes_sum(weights), lanes_sum(gaps), lanes_sum(distances), 0};
}

static void finish_row(const AttentionMatrix *call, int64_t row, float *scores) {
    int64_t first = matrix_first_key(call, row), end = matrix_key_end(call, row);
    if (call->bias) {
        const float *bias = matrix_row_bias(call, row);
        for (int64_t key = first; key < end; key++)
            scores[key] += bias[key];
    }
    SoftmaxSums sums = weigh_row(scores + first, end - first, call->start + row - first);
    sums.first_weight = first ? 0 : scores[0];
    matrix_store_figures(call, row, sums);
    float factor = 1 / sums.weights;
    for (int64_t key = first; key < end; key++)
        scores[key] *= factor;
    Matrix out = call->out;
    memset(matrix_at(out, row, 0), 0, first * type_bytes(out.type));
    row_from_floats(matrix_at(out, row, first), out.type, scores + first, end - first);
    memset(matrix_at(out, row, end), 0, (out.cols - end) * type_bytes(out.type));
}

void OF_PATH(attention_matrix)(Device *device, const AttentionMatrix *call) {
    int head_size = (int)call->keys.cols;
    int64_t panel_count = divide_up(call->keys.rows, TILE_COLS), stride = panel_count * TILE_COLS + LANES;
    size_t panel_bytes = panel_count * head_size * sizeof(TileRow);
    TileRow *panels = cpu_scratch(device, panel_bytes + omp_get_max_threads() * TASK_ROWS * stride * sizeof(float));
    if (!panels)
        return;
#pragma omp parallel if (call->out.rows * call->out.cols > PARALLEL_VALUES)
    {
        float *own = (float *)(panels + panel_count * head_size) + omp_get_thread_num() * TASK_ROWS * stride;
#pragma omp for
        for (int64_t panel = 0; panel < panel_count; panel++)
            panel_load(panels + panel * head_size, (Vectors){call->keys, head_size, 1, 0}, panel * TILE_COLS);
#pragma omp for schedule(dynamic) nowait
        for (int64_t first = 0; first < call->queries.rows; first += TASK_ROWS) {
            Matrix scores = matrix_dense(own, TYPE_F32, MIN(TASK_ROWS, call->queries.rows - first), stride);
            score_rows(scores, call, panels, first);
            for (int64_t row = 0; row < scores.rows; row++)
                finish_row(call, first + row, matrix_at(scores, row, 0));
        }
    }
}
#endif
