// The plain delta ops, which are the other devices' oracle, against what they must satisfy; and the tuned ones'
// threads.
#include <omp.h>

#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "tests/unit/unit.h"

enum { ROWS = 7, KEY_HEADS = 2, VALUE_HEADS = 6, KEY_SIZE = 16, VALUE_SIZE = 8, TAPS = 4 };
enum { OUT_COLS = VALUE_HEADS * VALUE_SIZE, CHANNELS = 2 * KEY_HEADS * KEY_SIZE + OUT_COLS };
enum { PADDING = 4, IN_COLS = CHANNELS + OUT_COLS + 2 * VALUE_HEADS + PADDING };

static float filter[CHANNELS * TAPS], decay_log[VALUE_HEADS], decay_bias[VALUE_HEADS], norm_weight[VALUE_SIZE];
static float in[ROWS * IN_COLS], given[ROWS * OUT_COLS];
static const DeltaRule rule = {KEY_HEADS, VALUE_HEADS, KEY_SIZE,   VALUE_SIZE,  TAPS,
                               filter,    decay_log,   decay_bias, norm_weight, 1e-2f};
static Device *device;

static void draw(float *values, size_t count) {
    static uint64_t draws;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(2 * random_uniform(random_key(0, draws++)) - 1);
}
#define DRAW(array) draw(array, G_N_ELEMENTS(array))

static void forward(float *out, int rows_a_call) {
    g_autofree float *state = g_new(float, delta_state_floats(&rule));
    for (int start = 0; start < ROWS; start += rows_a_call) {
        int rows = MIN(rows_a_call, ROWS - start);
        device->ops.delta(device, &(Delta){.out = matrix_dense(out + start * OUT_COLS, TYPE_F32, rows, OUT_COLS),
                                           .in = matrix_dense(in + start * IN_COLS, TYPE_F32, rows, IN_COLS),
                                           .rule = &rule,
                                           .state = state,
                                           .start = start});
    }
}

static double loss_with(int input, float change) {
    float out[ROWS * OUT_COLS], kept = in[input];
    in[input] += change;
    forward(out, ROWS);
    in[input] = kept;
    double loss = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(out); i++)
        loss += (double)out[i] * given[i];
    return loss;
}

TEST(continued_calls_equal_one_call) {
    float whole[ROWS * OUT_COLS], pieces[ROWS * OUT_COLS];
    forward(whole, ROWS);
    for (int rows = 1; rows < ROWS; rows++) {
        forward(pieces, rows);
        for (size_t i = 0; i < G_N_ELEMENTS(whole); i++)
            assert_true(fabsf(pieces[i] - whole[i]) < 1e-7f);
    }
}

TEST(the_gradient_agrees_with_finite_differences) {
    assert_int_equal(delta_in_cols(&rule), IN_COLS);
    float gradient[ROWS * IN_COLS];
    device->ops.delta_backward(device, matrix_dense(gradient, TYPE_F32, ROWS, IN_COLS),
                               matrix_dense(given, TYPE_F32, ROWS, OUT_COLS),
                               &(Delta){.in = matrix_dense(in, TYPE_F32, ROWS, IN_COLS), .rule = &rule});
    const double step = 1.0 / 64, bound = 3e-6;
    for (int col = 0; col < IN_COLS; col++) {
        double largest = 0;
        for (int i = col; i < ROWS * IN_COLS; i += IN_COLS) {
            double near = loss_with(i, step) - loss_with(i, -step),
                   far = loss_with(i, 2 * step) - loss_with(i, -2 * step);
            assert_true(fabs((8 * near - far) / (12 * step) - gradient[i]) < bound);
            largest = fmax(largest, fabsf(gradient[i]));
        }
        assert_true(col < IN_COLS - PADDING ? largest > 10 * bound : largest == 0);
    }
}

typedef struct {
    float out[ROWS * OUT_COLS], gradient[ROWS * IN_COLS];
} Results;

static Results run_on_threads(Device *tuned, int threads) {
    omp_set_num_threads(threads);
    Results results;
    Ops ops = tuned->ops;
    size_t bytes = MAX(ops.delta_work_bytes(tuned, &rule, ROWS, false), ops.delta_work_bytes(tuned, &rule, ROWS, true));
    g_autofree float *state = g_new(float, delta_state_floats(&rule));
    Delta call = {.out = matrix_dense(results.out, TYPE_F32, ROWS, OUT_COLS),
                  .in = matrix_dense(in, TYPE_F32, ROWS, IN_COLS),
                  .rule = &rule,
                  .state = state,
                  .work = ops.allocate(tuned, bytes)};
    ops.delta(tuned, &call);
    ops.delta_backward(tuned, matrix_dense(results.gradient, TYPE_F32, ROWS, IN_COLS),
                       matrix_dense(given, TYPE_F32, ROWS, OUT_COLS), &call);
    ops.release(tuned, call.work);
    return results;
}

TEST(no_bit_depends_on_the_threads) {
    for (const CpuPath *const *path = cpu_paths; *path; path++) {
        if (!(*path)->runs_here())
            continue;
        Device *tuned = cpu_open(*path);
        Results alone = run_on_threads(tuned, 1);
        for (int threads = 2; threads <= KEY_HEADS + 1; threads++) {
            Results shared = run_on_threads(tuned, threads);
            assert_memory_equal(&shared, &alone, sizeof alone);
        }
        tuned->ops.close(tuned);
    }
}

int main(void) {
    DRAW(filter);
    DRAW(decay_log);
    DRAW(decay_bias);
    DRAW(norm_weight);
    DRAW(in);
    DRAW(given);
    device = cpu_open(NULL);
    const struct CMUnitTest tests[] = {cmocka_unit_test(continued_calls_equal_one_call),
                                       cmocka_unit_test(the_gradient_agrees_with_finite_differences),
                                       cmocka_unit_test(no_bit_depends_on_the_threads)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device->ops.close(device);
    return failed;
}
