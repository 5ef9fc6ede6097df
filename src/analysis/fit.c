#include "analysis/fit.h"

#include <lapacke.h>

// More rounds, and a shrinkage from a tenth to three times this, change held-out prices by under 1%.
enum { ROUNDS = 3 };
static const double SHRINK = 1;

// Present if the system's LAPACK is OpenBLAS, whose own threads would fight the caller's and change the rounding.
extern void openblas_set_num_threads(int count) __attribute__((weak));

// Square matrices are double, in LAPACK's column-major order.
#define AT(matrix, row, col) (matrix)[(col) * size + (row)]

typedef struct {
    Device *host;
    int size;
    Matrix centred, product;
    float *vector_weights, *gradient_weights; // [rows]
    Matrix across;                            // [size, padded rows]
} Work;

static Matrix new_matrix(Arena *arena, int64_t rows, int64_t cols) {
    return matrix_dense(arena_on_host(arena, rows * cols * sizeof(float)), TYPE_F32, rows, cols);
}

// out = in weights^T
static void multiply(Device *host, Matrix out, Matrix in, Matrix weights) {
    g_auto(Arena) arena = arena_new(host);
    Weights packed = arena_pack(&arena, &weights, 1, TYPE_F32);
    if (!packed.data)
        g_error("out of memory");
    host->ops.matmul(host, out, in, &packed, NULL, false);
}

// Each row's |map row|^2, scaled to sum to 1. A NULL map is the identity.
static void weigh_rows(float *weights, const Work *work, Matrix rows, const Matrix *map) {
    Matrix mapped = map ? work->product : rows;
    if (map)
        multiply(work->host, mapped, rows, *map);
    work->host->ops.head_dots(work->host, weights, mapped, mapped, work->size);
    double sum = 0;
    for (int64_t row = 0; row < rows.rows; row++)
        sum += weights[row];
    for (int64_t row = 0; row < rows.rows; row++)
        weights[row] = (float)(sum > 0 ? weights[row] / sum : 1.0 / (double)rows.rows);
}

// Shrunk towards its diagonal, the more the smaller the sample: a direction that the sample missed is not absent.
static void weighted_covariance(double *out, const Work *work, Matrix rows, const float *weights, double least) {
    int size = work->size;
    enum { LINE = 16 }; // rows at a time, so that whole cache lines are written
    for (int64_t first = 0; first < rows.rows; first += LINE) {
        const float *x = matrix_at(rows, first, 0);
        int count = (int)MIN(LINE, rows.rows - first);
        float roots[LINE];
        for (int row = 0; row < count; row++)
            roots[row] = sqrtf(weights[first + row]);
        for (int i = 0; i < size; i++) {
            float *to = matrix_at(work->across, i, first);
            for (int row = 0; row < count; row++)
                to[row] = x[row * rows.stride + i] * roots[row];
        }
    }
    g_autofree float *sums = g_new0(float, size *size);
    multiply(work->host, matrix_dense(sums, TYPE_F32, size, size), work->across, work->across);
    double mean = 0, shrink = 1e-5 + SHRINK * size / (double)rows.rows;
    for (int i = 0; i < size * size; i++)
        out[i] = sums[i];
    for (int i = 0; i < size; i++)
        mean += AT(out, i, i) / size;
    for (int i = 0; i < size; i++)
        AT(out, i, i) += shrink * AT(out, i, i) + 1e-9 * mean + least;
}

static void recentre(const Work *work, float *centre, Matrix vectors) {
    double sums[HEAD_SIZE_MAX] = {0}, total = 0;
    for (int64_t row = 0; row < vectors.rows; row++) {
        const float *x = matrix_at(vectors, row, 0);
        total += work->vector_weights[row];
        for (int i = 0; i < work->size; i++)
            sums[i] += (double)work->vector_weights[row] * x[i];
    }
    for (int i = 0; i < work->size; i++)
        centre[i] = (float)(sums[i] / total);
    for (int64_t row = 0; row < vectors.rows; row++) {
        const float *x = matrix_at(vectors, row, 0);
        float *out = matrix_at(work->centred, row, 0);
        for (int i = 0; i < work->size; i++)
            out[i] = x[i] - centre[i];
    }
}

// With fisher = L L^T, LAPACK gives Z with fisher covariance Z = Z diag(w) and Z^T fisher^-1 Z = 1. The balanced
// table is then diag(w)^(-1/4) Z^T, and the inverse's transpose is diag(w)^(1/4) Z^T fisher^-1. Overwrites both inputs.
static bool balance(Matrix forward, Matrix inverse_transposed, double *covariance, double *fisher, int size) {
    double spectrum[HEAD_SIZE_MAX], *basis = covariance, mean_root = 0;
    if (LAPACKE_dsygvd(LAPACK_COL_MAJOR, 3, 'V', 'L', size, basis, size, fisher, size, spectrum) != 0 ||
        !(spectrum[0] > 0))
        return false;
    g_autofree double *dual = g_memdup2(basis, size * size * sizeof *dual);
    LAPACKE_dpotrs(LAPACK_COL_MAJOR, 'L', size, size, fisher, size, dual, size);
    for (int i = 0; i < size; i++)
        mean_root += sqrt(spectrum[i]) / size;
    for (int row = 0; row < size; row++) {
        double scale = 1 / sqrt(sqrt(spectrum[row]) * mean_root); // y gets a mean square of 1
        for (int col = 0; col < size; col++) {
            matrix_set(forward, row, col, (float)(AT(basis, col, row) * scale));
            matrix_set(inverse_transposed, row, col, (float)(AT(dual, col, row) / scale));
        }
    }
    return true;
}

// Rotates each column of `in` into a row of `out`. The components are dealt out in turn, so that where the rotation
// works in blocks, each block has strong and weak ones.
static void rotate_into_rows(Matrix out, Matrix in) {
    int size = (int)in.cols, block = size & -size, blocks = size / block;
    for (int col = 0; col < size; col++) {
        float *rotated = matrix_at(out, col, 0);
        for (int row = 0; row < size; row++)
            rotated[row % blocks * block + row / blocks] = matrix_get(in, row, col);
        hadamard_rotate(rotated, size);
    }
}

void fit_table(FittedTable table, Device *host, Matrix vectors, Matrix gradients) {
    int size = (int)vectors.cols;
    int64_t rows = vectors.rows;
    if (openblas_set_num_threads)
        openblas_set_num_threads(1);
    g_auto(Arena) arena = arena_new(host);
    Matrix forward = new_matrix(&arena, size, size), dual = new_matrix(&arena, size, size);
    Work work = {host,
                 size,
                 new_matrix(&arena, rows, size),
                 new_matrix(&arena, rows, size),
                 new_matrix(&arena, 1, rows).data,
                 new_matrix(&arena, 1, rows).data,
                 new_matrix(&arena, size, round_up(rows, 8))};
    double *covariance = arena_on_host(&arena, 2 * size * size * sizeof *covariance),
           *fisher = covariance + size * size;
    memset(table.centre, 0, size * sizeof *table.centre);
    for (int i = 0; i < size; i++) {
        matrix_set(forward, i, i, 1);
        matrix_set(dual, i, i, 1);
    }
    for (int round = 0; round < ROUNDS && rows > 0; round++) {
        weigh_rows(work.vector_weights, &work, gradients, round ? &dual : NULL);
        recentre(&work, table.centre, vectors);
        weigh_rows(work.gradient_weights, &work, work.centred, round ? &forward : NULL);
        // The floor on the variance keeps y within f16's range for vectors unlike any in the sample.
        weighted_covariance(covariance, &work, work.centred, work.vector_weights, 1e-8);
        weighted_covariance(fisher, &work, gradients, work.gradient_weights, 1e-60);
        if (!balance(forward, dual, covariance, fisher, size))
            break;
    }
    rotate_into_rows(table.inverse, dual);
    rotate_into_rows(dual, forward);
    for (int row = 0; row < size; row++)
        for (int col = 0; col < size; col++)
            matrix_set(table.forward, row, col, matrix_get(dual, col, row));
}
