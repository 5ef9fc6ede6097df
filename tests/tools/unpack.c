// tool-unpack DEVICE MODEL_FOLDER TOKENS_FILE ARMS: stores the first two layers' keys and values in a packed cache that
// grows, in uneven pieces, and after each reads them back beside the simulated ones. A line for each arm but `ref` has
// the values compared, those that differ, the cache's bytes and the arm's.
#include "pass/block.h"
#include "tests/tools/subject.h"

enum { LAYERS = 2 };

typedef struct {
    Pass *pass;
    PackedCache *cache;
    Matrix unpacked;
    Attention simulated[LAYERS];
    Matrix exact[LAYERS][SIDE_COUNT];
    int64_t compared, differing;
} Comparison;

static Matrix on_host(Pass *pass, Matrix matrix) {
    void *copy = arena_on_host(&pass->arena, matrix_bytes(matrix));
    pass->device->ops.download(pass->device, copy, matrix.data, matrix_bytes(matrix));
    matrix.data = copy;
    return matrix;
}

static void compare(Comparison *work, int layer, Side side, int recent) {
    const Attention *call = &work->simulated[layer];
    int64_t first = packed_cache_first(work->cache, layer), length = packed_cache_length(work->cache, layer);
    Matrix got = pass_scratch(work->unpacked, length - first, side_width(work->pass->config, side));
    packed_cache_read(work->cache, layer, side, got, first);
    got = on_host(work->pass, got);
    for (int64_t position = first; position < length; position++) {
        Matrix wanted = length - 1 - position < recent ? (side == SIDE_KEYS ? call->recent_keys : call->recent_values)
                                                       : (side == SIDE_KEYS ? call->keys : call->values);
        for (int64_t col = 0; col < got.cols; col++, work->compared++)
            work->differing += matrix_get(got, position - first, col) != matrix_get(wanted, position, col);
    }
}

static bool simulate(Comparison *work, const Arm *arm, GError **error) {
    Pass *pass = work->pass;
    DeviceArm simulated = storage_add_arm(pass, arm);
    Matrix residual = pass_new_residual(pass);
    pass_embed(pass, residual);
    for (int layer = 0; layer < LAYERS; layer++) {
        const LayerWeights *weights = engine_layer(pass->engine, layer, false, error);
        if (!weights)
            return false;
        block_project(pass, weights, residual);
        Attention *call = &work->simulated[layer];
        storage_read(call, pass, simulated, layer, 0, pass->rows);
        Matrix *reads[] = {&call->keys, &call->values, &call->recent_keys, &call->recent_values};
        for (size_t i = 0; i < G_N_ELEMENTS(reads); i++)
            *reads[i] = on_host(pass, *reads[i]);
        for (Side side = 0; side < SIDE_COUNT; side++) {
            work->exact[layer][side] = pass_new_side(pass, side, TYPE_F32);
            pass->device->ops.convert(pass->device, work->exact[layer][side], pass->now.exact[side]);
        }
    }
    return true;
}

static bool check_arm(const Subject *subject, Engine *engine, Arm *arm, GError **error) {
    static const int64_t pieces[] = {1, 2, 30, 1, 1, 7, 70, 1, 33};
    arm->scales = g_new(float, side_count(arm->config) * SCALES_MAX);
    for (int i = 0; i < side_count(arm->config) * SCALES_MAX; i++)
        arm->scales[i] = f16_round_saturating(0.05f * (float)(1 + i % SCALES_MAX) + 0.001f * (float)i);
    const int64_t starts[] = {0, subject->count};
    g_auto(Pass) pass = pass_start(engine, (Batch){subject->tokens, starts, 1}, false);
    g_autoptr(PackedCache) cache = packed_cache_new(subject->device, arm, TYPE_F32, 1, error);
    Comparison work = {&pass, cache, .unpacked = pass_new_side(&pass, SIDE_VALUES, TYPE_F32)};
    if (!cache || !simulate(&work, arm, error))
        return false;
    for (int64_t first = 0, piece = 0, count; first < pass.rows; first += count, piece++) {
        count = MIN(pieces[piece % G_N_ELEMENTS(pieces)], pass.rows - first);
        if (!packed_cache_reserve(cache, MIN(first + count + piece % 3, pass.rows), error))
            return false;
        for (int layer = 0; layer < LAYERS; layer++) {
            packed_cache_append(cache, layer, matrix_rows(work.exact[layer][SIDE_KEYS], first, count),
                                matrix_rows(work.exact[layer][SIDE_VALUES], first, count));
            for (Side side = 0; side < SIDE_COUNT; side++)
                compare(&work, layer, side, arm->spared.recent);
        }
    }
    printf("%lld %lld %lld %lld\n", (long long)work.compared, (long long)work.differing,
           (long long)packed_cache_bytes(cache), (long long)arm_bytes(arm, pass.rows));
    return device_finish(subject->device, error);
}

static bool check_arms(const Subject *subject, GError **error) {
    g_autoptr(Engine) engine = engine_open(subject->device, subject->model, TYPE_F32, SIZE_MAX / 4, false);
    for (guint i = 1; i < subject->arms->len; i++)
        if (!check_arm(subject, engine, subject->arms->pdata[i], error))
            return false;
    return true;
}

int main(int argc, char **argv) {
    return argc == 5 ? subject_main(argv, check_arms) : EXIT_BAD_INPUT;
}
