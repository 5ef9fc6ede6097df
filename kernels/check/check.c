#include "kernels/check/check.h"

#include "base/random.h"
#include "kernels/check/trial.h"
#include "kernels/cpu/cpu.h"

// All ones is a NaN in every type, so reading a guard or a gap spoils the result too.
enum { GUARD_BYTES = 256, GAP_VALUES = 8, POISON = 0xFF };

typedef struct {
    char *memory;
    bool on_host;
    size_t bytes, row_bytes, used_row_bytes; // without the guards
} Buffer;

typedef struct {
    Matrix values; // on the host
    double bound;
} Result;

double type_epsilon(NumberType type) {
    return type == TYPE_F32 ? 0x1p-23 : type == TYPE_BF16 ? 0x1p-7 : 0x1p-10;
}

void trial_label(Trial *trial, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    g_vsnprintf(trial->label, sizeof trial->label, format, arguments);
    va_end(arguments);
}

static void *upload_guarded(Trial *trial, const void *host, Buffer buffer) {
    size_t total = buffer.bytes + 2 * GUARD_BYTES;
    buffer.memory = trial->device->ops.allocate(trial->device, total);
    if (!buffer.memory)
        longjmp(trial->abandon, 1);
    g_autofree char *image = memset(g_malloc(total), POISON, total);
    memcpy(image + GUARD_BYTES, host, buffer.bytes);
    trial->device->ops.upload(trial->device, buffer.memory, image, total);
    g_array_append_val(trial->buffers, buffer);
    return buffer.memory + GUARD_BYTES;
}

void *trial_upload(Trial *trial, const void *host, size_t bytes) {
    return upload_guarded(trial, host, (Buffer){.bytes = bytes, .row_bytes = bytes, .used_row_bytes = bytes});
}

void *trial_host_zeros(Trial *trial, size_t bytes) {
    Buffer buffer = {.memory = g_malloc0(bytes), .on_host = true};
    g_array_append_val(trial->buffers, buffer);
    return buffer.memory;
}

static Matrix poisoned_on_host(Trial *trial, NumberType type, int64_t rows, int64_t cols) {
    Matrix matrix = {NULL, type, rows, cols, round_up(cols, 8) + GAP_VALUES};
    size_t bytes = rows * matrix.stride * type_bytes(type);
    matrix.data = memset(trial_host_zeros(trial, bytes), POISON, bytes);
    return matrix;
}

static Matrix to_device(Trial *trial, Matrix matrix) {
    size_t value = type_bytes(matrix.type), row = matrix.stride * value;
    matrix.data =
        upload_guarded(trial, matrix.data,
                       (Buffer){.bytes = matrix.rows * row, .row_bytes = row, .used_row_bytes = matrix.cols * value});
    return matrix;
}

Matrix trial_host_input(Trial *trial, NumberType type, int64_t rows, int64_t cols, float spread) {
    Matrix matrix = poisoned_on_host(trial, type, rows, cols);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < cols; col++)
            matrix_set(matrix, row, col, spread * (float)(2 * random_uniform(random_key(0, trial->draws++)) - 1));
    return matrix;
}

Matrix trial_input(Trial *trial, NumberType type, int64_t rows, int64_t cols, float spread) {
    return to_device(trial, trial_host_input(trial, type, rows, cols, spread));
}

Matrix trial_output(Trial *trial, NumberType type, int64_t rows, int64_t cols) {
    return to_device(trial, poisoned_on_host(trial, type, rows, cols));
}

void trial_expect(Trial *trial, Matrix result, double bound) {
    Result kept = {result, bound};
    size_t bytes = ((result.rows - 1) * result.stride + result.cols) * type_bytes(result.type);
    kept.values.data = g_malloc0(bytes);
    trial->device->ops.download(trial->device, kept.values.data, result.data, bytes);
    g_array_append_val(trial->expected, kept);
}

Matrix trial_upload_view(Trial *trial, Matrix host) {
    host.data = trial_upload(trial, host.data, host.rows * host.stride * type_bytes(host.type));
    return host;
}

void trial_expect_as_one_row(Trial *trial, Matrix gradient, double bound) {
    trial_expect(trial, gradient, bound);
    Matrix *kept = &g_array_index(trial->expected, Result, trial->expected->len - 1).values;
    for (int64_t row = 1; row < kept->rows; row++)
        memmove(matrix_at(*kept, 0, row * kept->cols), matrix_at(*kept, row, 0), kept->cols * type_bytes(kept->type));
    *kept = matrix_dense(kept->data, kept->type, 1, kept->rows * kept->cols);
}

static bool guards_intact(const Trial *trial) {
    for (guint i = 0; i < trial->buffers->len; i++) {
        Buffer buffer = g_array_index(trial->buffers, Buffer, i);
        if (buffer.on_host)
            continue;
        size_t total = buffer.bytes + 2 * GUARD_BYTES;
        g_autofree unsigned char *image = g_malloc0(total);
        trial->device->ops.download(trial->device, image, buffer.memory, total);
        for (size_t row = 0; row < buffer.bytes; row += buffer.row_bytes)
            memset(image + GUARD_BYTES + row, POISON, buffer.used_row_bytes);
        if (image[0] != POISON || memcmp(image, image + 1, total - 1) != 0)
            return false;
    }
    return true;
}

static Trial trial_start(Device *device, NumberType type) {
    return (Trial){.device = device,
                   .type = type,
                   .buffers = g_array_new(FALSE, FALSE, sizeof(Buffer)),
                   .expected = g_array_new(FALSE, FALSE, sizeof(Result))};
}

static void trial_clear(Trial *trial) {
    for (guint i = 0; i < trial->buffers->len; i++) {
        Buffer buffer = g_array_index(trial->buffers, Buffer, i);
        if (buffer.on_host)
            g_free(buffer.memory);
        else
            trial->device->ops.release(trial->device, buffer.memory);
    }
    for (guint i = 0; i < trial->expected->len; i++)
        g_free(g_array_index(trial->expected, Result, i).values.data);
    g_array_unref(trial->buffers);
    g_array_unref(trial->expected);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Trial, trial_clear)

// The bound is the one that the case stated for the device under test.
static double share_of_bound(Matrix wanted, Result result) {
    Matrix got = result.values;
    double worst = 0;
    for (int64_t row = 0; row < got.rows; row++) {
        double squares = 0;
        for (int64_t col = 0; col < got.cols; col++)
            squares += pow(matrix_get(wanted, row, col), 2);
        double allowed = result.bound * sqrt(squares / (double)got.cols) + DBL_MIN;
        for (int64_t col = 0; col < got.cols; col++) {
            double truth = matrix_get(wanted, row, col);
            double share = fabs(matrix_get(got, row, col) - truth) / (allowed + type_epsilon(got.type) * fabs(truth));
            worst = isnan(share) ? INFINITY : fmax(worst, share);
        }
    }
    return worst;
}

typedef enum { RAN, NO_SUCH_CASE, REFUSED_MEMORY } Outcome;

// A device that has failed refuses memory too.
static Outcome run_case(Case *run, Trial *trial, int number) {
    if (setjmp(trial->abandon))
        return REFUSED_MEMORY;
    return run(trial, number) ? RAN : NO_SUCH_CASE;
}

static OpCheck check_op(Device *device, OpCases cases, NumberType type, int most_cases) {
    Device *plain = cpu_open(NULL);
    OpCheck check = {.op = cases.op, .type = type};
    for (; check.cases < most_cases && !check.device_failed; check.cases++) {
        g_auto(Trial) wanted = trial_start(plain, type), got = trial_start(device, type);
        Outcome of_plain = run_case(cases.run, &wanted, check.cases);
        if (of_plain == NO_SUCH_CASE)
            break;
        bool ran = of_plain == RAN && run_case(cases.run, &got, check.cases) == RAN;
        const char *fault = device->ops.finish(device);
        if (!fault && !ran)
            fault = "no memory is left for a small check";
        check.device_failed |= fault != NULL;
        if (!fault && !guards_intact(&got))
            fault = "wrote outside its output";
        double worst = fault ? INFINITY : 0;
        for (guint i = 0; !fault && i < wanted.expected->len; i++)
            worst = fmax(worst, share_of_bound(g_array_index(wanted.expected, Result, i).values,
                                               g_array_index(got.expected, Result, i)));
        if (worst > check.worst || check.device_failed) {
            check.worst = worst;
            g_snprintf(check.detail, sizeof check.detail, "%s%s%s", wanted.label, fault ? ": " : "",
                       fault ? fault : "");
        }
    }
    plain->ops.close(plain);
    return check;
}

static GArray *check_types(Device *device, NumberType first, NumberType last, int most_cases,
                           const char *const *unused) {
    const OpCases *const lists[] = {forward_cases, backward_cases};
    GArray *checks = g_array_new(FALSE, FALSE, sizeof(OpCheck));
    for (size_t list = 0; list < G_N_ELEMENTS(lists); list++)
        for (const OpCases *cases = lists[list]; cases->op; cases++)
            for (NumberType type = first; type <= last && !g_strv_contains(unused, cases->op); type++) {
                OpCheck check = check_op(device, *cases, type, most_cases);
                // An op that has only f32 cases serves every type.
                if (!check.cases && first != TYPE_F32)
                    check = check_op(device, *cases, TYPE_F32, most_cases);
                if (check.cases)
                    g_array_append_val(checks, check);
                if (check.device_failed)
                    return checks;
            }
    return checks;
}

GArray *check_ops(Device *device) {
    return check_types(device, TYPE_F32, TYPE_F16, INT_MAX, (const char *[]){NULL});
}

bool check_passed(const OpCheck *check, const Device *device, GError **error) {
    return check->worst <= 1 || fail_run(error, "%s %s %s in %s (%s)", device->name,
                                         check->device_failed ? "failed during" : "gives wrong results for", check->op,
                                         type_name(check->type), check->detail);
}

bool check_ops_briefly(Device *device, NumberType type, const char *const *unused, GError **error) {
    g_autoptr(GArray) checks = check_types(device, type, type, 1, unused);
    for (guint i = 0; i < checks->len; i++)
        if (!check_passed(&g_array_index(checks, OpCheck, i), device, error))
            return false;
    return true;
}
