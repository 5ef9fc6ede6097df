#include "analysis/scales.h"

#include <glib.h>
#include <stdlib.h>

enum { F16_MAGNITUDES = 1 << 15, F16_INFINITY = 0x7C00, ITERATIONS = 100 };

static void load_rotated(float *x, const float *from, int size, Format format) {
    memcpy(x, from, size * sizeof *x);
    format_enter(x, size, format);
}

// Absmax scales are f16, so counting them by code sorts them.
static void count_scales(int64_t *counts, Format format, Matrix vectors, int size) {
    memset(counts, 0, F16_MAGNITUDES * sizeof *counts);
#pragma omp parallel for reduction(+ : counts[ : F16_MAGNITUDES])
    for (int64_t row = 0; row < vectors.rows; row++)
        for (int64_t col = 0; col < vectors.cols; col += size) {
            float x[HEAD_SIZE_MAX];
            load_rotated(x, matrix_at(vectors, row, col), size, format);
            for (int first = 0; first < size; first += format.group) {
                float extreme = largest_magnitude(x + first, format.group);
                float scale = isfinite(extreme) ? absmax_scale(&extreme, 1, format.bits) : INFINITY;
                counts[f16_from_float(fabsf(scale))]++;
            }
        }
}

// The logarithms of the scales other than 0, sorted and without repeats.
typedef struct {
    int count;
    double values[F16_INFINITY];
    double counts_before[F16_INFINITY], sums_before[F16_INFINITY]; // [count + 1], with the repeats
} Logarithms;

static Logarithms *logarithms_new(const int64_t *counts) {
    Logarithms *all = g_new0(Logarithms, 1);
    for (int code = 1; code < F16_INFINITY; code++)
        if (counts[code]) {
            int i = all->count++;
            all->values[i] = logf(f16_to_float(code));
            all->counts_before[i + 1] = all->counts_before[i] + (double)counts[code];
            all->sums_before[i + 1] = all->sums_before[i] + (double)counts[code] * all->values[i];
        }
    return all;
}

static int count_up_to(const double *sorted, int count, double limit) {
    int low = 0;
    for (int high = count; low < high;) {
        int middle = (low + high) / 2;
        if (sorted[middle] <= limit)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static double value_of_rank(const Logarithms *all, double rank) {
    return all->values[count_up_to(all->counts_before, all->count, rank) - 1];
}

static double quantile(const Logarithms *all, double share) {
    double place = share * (all->counts_before[all->count] - 1), below = value_of_rank(all, floor(place));
    return below + (value_of_rank(all, ceil(place)) - below) * (place - floor(place));
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// One step of k-means. Of equal centres the first takes all their values, and a centre without values stays.
static void move_centres(double *centres, int count, const Logarithms *all) {
    for (int centre = 0, next, first = 0; centre < count; centre = next) {
        next = centre + count_up_to(centres + centre, count - centre, centres[centre]);
        int end =
            next < count ? count_up_to(all->values, all->count, (centres[centre] + centres[next]) / 2) : all->count;
        if (end == first + 1) // without the rounding of the sums, so that equal centres stay equal
            centres[centre] = all->values[first];
        else if (end > first)
            centres[centre] = (all->sums_before[end] - all->sums_before[first]) /
                              (all->counts_before[end] - all->counts_before[first]);
        first = end;
    }
    qsort(centres, count, sizeof *centres, compare_doubles);
}

// k-means on the logarithms of the absmax scales, from evenly spaced quantiles.
static void fit_dictionary(float *magnitudes, int count, const int64_t *counts) {
    g_autofree Logarithms *all = logarithms_new(counts);
    double centres[SCALES_MAX] = {0};
    for (int i = 0; all->count && i < count; i++)
        centres[i] = quantile(all, (i + 0.5) / count);
    for (int iteration = 0; iteration < ITERATIONS; iteration++)
        move_centres(centres, count, all);
    for (int i = 0; i < count; i++)
        magnitudes[i] = counts[F16_INFINITY] ? NAN : f16_round_saturating(expf((float)centres[i]));
}

// Takes the largest magnitude to the largest E4M3 number.
static float fit_e4m3_scale(Format format, Matrix vectors, int size) {
    uint32_t largest = 0; // a float's bits, so that a NaN wins
#pragma omp parallel for reduction(max : largest)
    for (int64_t row = 0; row < vectors.rows; row++)
        for (int64_t col = 0; col < vectors.cols; col += size) {
            float x[HEAD_SIZE_MAX];
            load_rotated(x, matrix_at(vectors, row, col), size, format);
            uint32_t own = float_to_bits(largest_magnitude(x, size));
            largest = MAX(largest, own);
        }
    return largest ? at_least(float_from_bits(largest) / E4M3_MAX, FLT_MIN) : 1;
}

void scales_fit(float *scales, const Format *formats, int count, Matrix vectors, int head_size) {
    for (int i = 0; i < count; i++)
        if (formats[i].kind == FORMAT_SCALED_E4M3)
            scales[i * SCALES_MAX] = fit_e4m3_scale(formats[i], vectors, head_size);
    g_autofree int64_t *counts = g_new(int64_t, F16_MAGNITUDES);
    // Dictionaries differ only in size and rotation, and those of one rotation share their counts.
    for (int rotation = 0; rotation <= head_size; rotation += 8) {
        bool counted = false;
        for (int i = 0; i < count; i++) {
            if (formats[i].kind != FORMAT_DICTIONARY || format_rotation(formats[i], head_size) != rotation)
                continue;
            if (!counted)
                count_scales(counts, formats[i], vectors, head_size);
            counted = true;
            fit_dictionary(scales + i * SCALES_MAX, format_scale_count(formats[i]), counts);
        }
    }
}
