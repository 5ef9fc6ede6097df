// The op checks must fail a device that is wrong.
#include "kernels/check/check.h"
#include "kernels/cpu/cpu.h"
#include "tests/unit/unit.h"

static Ops plain;

static void norm_that_skips_a_row(Device *device, Matrix out, Matrix in, const Norm *norm) {
    plain.norm(device, out, matrix_rows(in, 0, in.rows - 1), norm);
}

static void norm_that_overruns(Device *device, Matrix out, Matrix in, const Norm *norm) {
    plain.norm(device, out, in, norm);
    matrix_set(out, 0, out.cols, 0);
}

static void norm_that_is_a_little_off(Device *device, Matrix out, Matrix in, const Norm *norm) {
    plain.norm(device, out, in, norm);
    matrix_set(out, 1, 5, matrix_get(out, 1, 5) + 1e-4f);
}

TEST(faults_are_caught_and_named) {
    Device *device = cpu_open(NULL);
    plain = device->ops;
    const char *const none[] = {NULL}, *const norm[] = {"norm", NULL};
    assert_true(check_ops_briefly(device, TYPE_F32, none, NULL));
    typeof(plain.norm) faults[] = {norm_that_skips_a_row, norm_that_overruns, norm_that_is_a_little_off};
    for (size_t i = 0; i < G_N_ELEMENTS(faults); i++) {
        g_autoptr(GError) error = NULL;
        device->ops.norm = faults[i];
        assert_true(check_ops_briefly(device, TYPE_F32, norm, NULL));
        assert_false(check_ops_briefly(device, TYPE_F32, none, &error));
        assert_non_null(strstr(error->message, "norm in f32"));
    }
    plain.close(device);
}

static const char *failure;

static void *no_memory([[maybe_unused]] Device *device, [[maybe_unused]] size_t bytes) {
    return NULL;
}

static const char *give_failure([[maybe_unused]] Device *device) {
    return failure;
}

static void ruin_the_device(Device *device, [[maybe_unused]] Matrix out, [[maybe_unused]] Matrix in) {
    failure = "an illegal address";
    device->ops.allocate = no_memory;
}

static void assert_checks_end_with(Device *device, const char *op, const char *reason) {
    g_autoptr(GArray) checks = check_ops(device);
    g_autoptr(GError) error = NULL;
    const OpCheck *last = &g_array_index(checks, OpCheck, checks->len - 1);
    assert_string_equal(last->op, op);
    assert_false(check_passed(last, device, &error));
    assert_non_null(strstr(error->message, "failed during"));
    assert_non_null(strstr(error->message, reason));
}

TEST(a_failed_device_is_told_from_a_full_one) {
    Device *device = cpu_open(NULL);
    device->ops.finish = give_failure;
    device->ops.convert = ruin_the_device;
    assert_checks_end_with(device, "convert", "an illegal address");
    assert_checks_end_with(device, "convert", "an illegal address"); // now it refuses the first buffer
    failure = NULL;
    assert_checks_end_with(device, "convert", "no memory");
    device->ops.close(device);
}

// The op checks give the fitted formats too few rows to fill a vector's lanes, since a GPU may break ties otherwise.
TEST(every_cpu_path_gives_the_plain_trellis_codes) {
    enum { ROWS = 75, BITS = 8, VALUES = ROWS * BITS * HEAD_SIZE_MAX };
    static float in[VALUES], wanted[VALUES], got[VALUES];
    Format formats[BITS];
    for (int head = 0; head < BITS; head++)
        formats[head] = (Format){.kind = FORMAT_FITTED, .bits = head + 1};
    Device *oracle = cpu_open(NULL);
    for (const int *size = (const int[]){8, 40, 64, 160, HEAD_SIZE_MAX, 0}; *size; size++) {
        for (int i = 0; i < VALUES; i++) // one vector is all zeros
            in[i] = i / *size == 50 * BITS ? 0 : (float)tan(3 * random_uniform(random_key(*size, i)) - 1.5);
        Quantize call = {matrix_dense(wanted, TYPE_F32, ROWS, BITS * *size),
                         matrix_dense(in, TYPE_F32, ROWS, BITS * *size), formats, *size, .start = 13};
        oracle->ops.quantize(oracle, &call);
        call.out.data = got;
        for (const CpuPath *const *path = cpu_paths; *path; path++) {
            if (!(*path)->runs_here())
                continue;
            Device *device = cpu_open(*path);
            memset(got, 0, sizeof got);
            device->ops.quantize(device, &call);
            assert_memory_equal(got, wanted, matrix_bytes(call.out));
            device->ops.close(device);
        }
    }
    oracle->ops.close(oracle);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(faults_are_caught_and_named),
                                       cmocka_unit_test(every_cpu_path_gives_the_plain_trellis_codes),
                                       cmocka_unit_test(a_failed_device_is_told_from_a_full_one)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
