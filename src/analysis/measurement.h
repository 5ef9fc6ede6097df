// What arms measured on one set of spans.
#pragma once

#include "analysis/statistics.h"

typedef struct {
    double seconds; // the arm's share of its task
    double peak_bytes;
} TaskCost;

typedef struct {
    const Arm *arm;
    double predicted_kl; // or NaN
    bool is_filled;      // the rest holds what was measured
    NumberType precision;
    TokenScore *scores; // [span][scored]
    TaskCost *costs;    // [span]
    Figures figures;
} Measurement;

typedef struct {
    const Samples *windows; // borrowed
    int64_t spans, context, scored;
    int count;
    Measurement *arms;
    GStrv texts; // borrowed, or NULL: the titles of several texts, each with an equal run of the spans
} Measurements;

// `windows` is not empty, and the last `scored` predictions of each count.
Measurements measurements_new(const GPtrArray *arms, const Samples *windows, int64_t scored);
void measurements_clear(Measurements *measurements);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Measurements, measurements_clear)

// Copies scores and costs of the shape that `all` has.
void measurement_fill(Measurement *arm, const Measurements *all, const TokenScore *scores, const TaskCost *costs,
                      NumberType precision);

static inline int64_t window_length(int64_t context, int64_t scored) {
    return context + scored + 1;
}

static inline Window window_of(const Samples *windows, int64_t index, int64_t scored) {
    Batch one = samples_batch(windows, index, 1);
    return (Window){batch_sample(one, 0), batch_length(one, 0) - 1 - scored, scored};
}

static inline int64_t spans_of_a_text(const Measurements *all) {
    return all->texts ? all->spans / g_strv_length(all->texts) : all->spans;
}

Figures measurement_of_text(const Measurements *all, const Measurement *arm, int text);

// The mean KL of scored positions `first` to `end - 1`, over all spans.
double measurement_kl_between(const Measurements *all, const Measurement *arm, int64_t first, int64_t end);

// The inverse of type_name, and f32 for any other word, such as auto.
NumberType precision_by_name(const char *name);
