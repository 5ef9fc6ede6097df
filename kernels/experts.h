// What the back ends' versions of the expert ops share.
#pragma once

#include "kernels/ops.h"

// For a device whose weights are plain rows.
static inline Weights weights_cut_rows(Weights all, int groups) {
    all.outputs /= groups;
    all.groups = groups;
    all.group_bytes = (size_t)(all.outputs * all.inputs) * type_bytes(all.type);
    return all;
}

static inline Weights weights_group(Weights all, int group) {
    all.data = (char *)all.data + group * all.group_bytes;
    all.groups = 1;
    return all;
}

static inline void matmul_each_group(Device *device, Matrix out, Matrix in, const Weights *weights,
                                     const int32_t *starts) {
    for (int group = 0; group < weights->groups; group++) {
        Weights own = weights_group(*weights, group);
        int64_t first = starts[group], rows = starts[group + 1] - first;
        if (rows)
            device->ops.matmul(device, matrix_rows(out, first, rows), matrix_rows(in, first, rows), &own, NULL, false);
    }
}

SHARED_INLINE void route_row(Route call, int64_t row) {
    int64_t first = row * call.rule.chosen;
    routing_apply(call.choices + first, call.weights + first, call.rule, (const float *)matrix_at(call.logits, row, 0));
}

SHARED_INLINE void route_row_backward(Matrix out, const float *given, const int32_t *places, Route call, int64_t row) {
    int64_t first = row * call.rule.chosen;
    routing_backward((float *)matrix_at(out, row, 0), (int)out.cols, call.rule,
                     (const float *)matrix_at(call.logits, row, 0), call.choices + first, places + first, given);
}

typedef struct {
    const float *values; // NULL for a term that is left out
    float weight;
} RowTerm;

SHARED_INLINE RowTerm row_sum_term(RowSum call, int64_t row, int term) {
    int64_t index = row * call.terms + term, place = (call.places ? call.places[index] : index) - call.first_place;
    RowTerm found = {NULL, call.weights ? call.weights[index] : 1};
    if (place >= 0 && place < call.in.rows)
        found.values = (const float *)matrix_at(call.in, place, 0);
    return found;
}
