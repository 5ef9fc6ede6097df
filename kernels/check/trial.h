// One run of one case on one device. A case makes its buffers here, so that two devices see the same numbers.
#pragma once

#include <glib.h>
#include <setjmp.h>

#include "kernels/ops.h"

typedef struct {
    Device *device;
    NumberType type;
    char label[96];
    GArray *buffers;
    GArray *expected; // of Result
    uint64_t draws;
    jmp_buf abandon; // for when the device gives no memory
} Trial;

// Gives false if the op has no case of that number. Case 0 is the smallest that touches most of the op.
typedef bool Case(Trial *trial, int number);

typedef struct {
    const char *op;
    Case *run;
} OpCases;

// Both end with a NULL op.
extern const OpCases forward_cases[], backward_cases[];

Case clip_case, matmul_groups_case, route_case, route_backward_case, gather_case, add_rows_case;
Case attention_matrix_case, checksum_case, packed_read_case, packed_attention_case;
Case quantize_case, activate_case, activate_backward_case, delta_case, delta_backward_case;

// Sums in f32 against sums in double.
#define F32_BOUND 1e-5

// Declares `c`, the case of that number.
#define PICK_CASE(cases, number)                                                                                       \
    if ((number) >= (int)G_N_ELEMENTS(cases))                                                                          \
        return false;                                                                                                  \
    const typeof((cases)[0]) c = (cases)[number]

// Values spread evenly over -spread to spread, with gaps between the rows; on the host, or on the device.
Matrix trial_host_input(Trial *trial, NumberType type, int64_t rows, int64_t cols, float spread);
Matrix trial_input(Trial *trial, NumberType type, int64_t rows, int64_t cols, float spread);

static inline const float *trial_vector(Trial *trial, int64_t size) {
    return trial_input(trial, TYPE_F32, 1, size, 1).data;
}

// Some of every kind, and SCALES_MAX scales for inputs of that spread.
extern const Format trial_formats[];
extern const int trial_format_count;
const float *trial_scales(Trial *trial, float spread);

void *trial_host_zeros(Trial *trial, size_t bytes);

// Starts as NaN.
Matrix trial_output(Trial *trial, NumberType type, int64_t rows, int64_t cols);

// A copy of host memory on the device.
void *trial_upload(Trial *trial, const void *host, size_t bytes);
Matrix trial_upload_view(Trial *trial, Matrix host);

// Each value must be within `bound` times the root mean square of its row, plus the rounding of its own type.
void trial_expect(Trial *trial, Matrix result, double bound);
// For a gradient, some of whose rows can be zero: the root mean square is that of all rows.
void trial_expect_as_one_row(Trial *trial, Matrix gradient, double bound);

void trial_label(Trial *trial, const char *format, ...) G_GNUC_PRINTF(2, 3);

// The relative step between neighbouring values.
double type_epsilon(NumberType type);
