// Prints the median seconds of one op on a device, on random data.
//     tool-op_speed DEVICE attention|delta|delta_backward ROWS HEADS KV_HEADS HEAD_SIZE
// For the delta rule, the heads are those of the values and of the keys.
//     tool-op_speed DEVICE matmul_groups ROWS GROUPS OUTPUTS INPUTS
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"
#include "kernels/arena.h"
#include "kernels/devices.h"

// Roughly standard normal: zeros would draw less power, and run faster.
static Matrix random_matrix(Arena *arena, NumberType type, int64_t rows, int64_t cols) {
    enum { PERIOD = 509 };
    Matrix block = matrix_dense(arena_on_host(arena, PERIOD * cols * sizeof(float)), TYPE_F32, PERIOD, cols);
    for (int64_t i = 0; i < PERIOD * cols; i++) {
        double share = random_uniform(random_key(arena->bytes, i));
        ((float *)block.data)[i] = (float)(0.55 * log(share / (1 - share)));
    }
    block.data = arena_upload(arena, block.data, matrix_bytes(block));
    Matrix all = arena_matrix(arena, type, rows, cols);
    for (int64_t first = 0; first < rows && !arena->exhausted; first += PERIOD) {
        int64_t count = MIN(PERIOD, rows - first);
        arena->device->ops.convert(arena->device, matrix_rows(all, first, count), matrix_rows(block, 0, count));
    }
    return all;
}

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_attention(Device *device, const void *call) {
    device->ops.attention(device, call);
}

static bool report(Arena *arena, void (*run)(Device *, const void *), const void *call, GError **error) {
    enum { ROUNDS = 7, CALLS = 4 };
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        if (!arena_check(arena, "the operands", error) || !device_finish(arena->device, error))
            return false;
        double started = clock_seconds();
        for (int i = 0; i < CALLS; i++)
            run(arena->device, call);
        arena->device->ops.finish(arena->device);
        seconds[round] = (clock_seconds() - started) / CALLS;
    }
    qsort(seconds, ROUNDS, sizeof *seconds, compare_seconds);
    printf("%.6g\n", seconds[ROUNDS / 2]);
    return device_finish(arena->device, error);
}

static bool time_attention(Arena *arena, int rows, int heads, int kv_heads, int size, GError **error) {
    NumberType type = arena->device->fastest_type;
    Attention call = {.out = arena_matrix(arena, type, rows, heads * size),
                      .queries = random_matrix(arena, type, rows, heads * size),
                      .keys = random_matrix(arena, type, rows, kv_heads * size),
                      .values = random_matrix(arena, type, rows, kv_heads * size),
                      .head_size = size,
                      .scale = 1 / sqrtf((float)size)};
    return report(arena, run_attention, &call, error);
}

typedef struct {
    Delta call;
    Matrix in_gradient, out_gradient; // empty in a forward call
} DeltaRun;

static void run_delta(Device *device, const void *data) {
    const DeltaRun *run = data;
    if (run->in_gradient.rows)
        device->ops.delta_backward(device, run->in_gradient, run->out_gradient, &run->call);
    else
        device->ops.delta(device, &run->call);
}

static bool time_delta(Arena *arena, bool backward, int rows, int heads, int key_heads, int size, GError **error) {
    Device *device = arena->device;
    DeltaRule rule = {key_heads, heads, size, size, .taps = 4, .norm_epsilon = 1e-6f};
    rule.filter = rule.decay_log = rule.decay_bias = rule.norm_weight =
        random_matrix(arena, TYPE_F32, delta_channels(&rule), rule.taps).data;
    size_t work_floats = divide_up(device->ops.delta_work_bytes(device, &rule, rows, backward), sizeof(float));
    DeltaRun run = {.call = {.out = arena_matrix(arena, device->fastest_type, rows, heads * size),
                             .in = random_matrix(arena, TYPE_F32, rows, delta_in_cols(&rule)),
                             .rule = &rule,
                             .state = arena_matrix(arena, TYPE_F32, 1, delta_state_floats(&rule)).data,
                             .work = arena_matrix(arena, TYPE_F32, 1, work_floats).data}};
    if (backward) {
        run.in_gradient = arena_matrix(arena, TYPE_F32, rows, run.call.in.cols);
        run.out_gradient = random_matrix(arena, TYPE_F32, rows, heads * size);
    }
    return report(arena, run_delta, &run, error);
}

typedef struct {
    Matrix out, in;
    Weights weights;
    const int32_t *starts;
} GroupsRun;

static void run_groups(Device *device, const void *data) {
    const GroupsRun *run = data;
    device->ops.matmul_groups(device, run->out, run->in, &run->weights, run->starts);
}

static bool time_groups(Arena *arena, int rows, int groups, int outputs, int inputs, GError **error) {
    Device *device = arena->device;
    NumberType type = device->fastest_type;
    Matrix host =
        matrix_dense(arena_on_host(arena, (size_t)outputs * inputs * sizeof(float)), TYPE_F32, outputs, inputs);
    for (int64_t i = 0; i < host.rows * host.cols; i++)
        ((float *)host.data)[i] = (float)(random_uniform(random_key(0, i)) - 0.5);
    Matrix *parts = arena_on_host(arena, groups * sizeof *parts);
    int32_t *starts = arena_on_host(arena, (groups + 1) * sizeof *starts);
    for (int group = 0; group < groups; group++) {
        parts[group] = host;
        starts[group + 1] = (int32_t)((int64_t)rows * (group + 1) / groups);
    }
    GroupsRun run = {arena_matrix(arena, type, rows, outputs), random_matrix(arena, type, rows, inputs),
                     arena_pack_groups(arena, parts, groups, type, groups), starts};
    return report(arena, run_groups, &run, error);
}

int main(int count, char **words) {
    g_autoptr(GError) error = NULL;
    Device *device = count == 7 ? device_open(words[1], 0, &error) : NULL;
    if (device) {
        Arena arena = arena_new(device);
        int rows = atoi(words[3]), heads = atoi(words[4]), kv_heads = atoi(words[5]), size = atoi(words[6]);
        if (g_str_has_prefix(words[2], "delta"))
            time_delta(&arena, g_str_has_suffix(words[2], "backward"), rows, heads, kv_heads, size, &error);
        else if (g_str_equal(words[2], "matmul_groups"))
            time_groups(&arena, rows, heads, kv_heads, size, &error);
        else
            time_attention(&arena, rows, heads, kv_heads, size, &error);
        arena_clear(&arena);
        device->ops.close(device);
    }
    if (error || !device)
        fprintf(stderr, "%s\n", error ? error->message : "see the head of tests/tools/op_speed.c for the arguments");
    return error || !device;
}
