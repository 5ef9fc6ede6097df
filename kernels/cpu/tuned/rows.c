// The ops that treat each row by itself. A chunk's rows have often left the caches, so they fetch later ones early.
#include "kernels/cpu/tuned/activations.h"
#include "kernels/cpu/tuned/path.h"
#include "kernels/math/clip.h"

static void convert([[maybe_unused]] Device *device, Matrix out, Matrix in) {
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++)
        row_convert(matrix_at(out, row, 0), out.type, matrix_at(in, row, 0), in.type, in.cols);
}

// Gives the factor that the norm applies, after taking away `mean`.
static float measure_row(float *mean, const float *x, int64_t size, const Norm *norm) {
    Floats sum = splat(0), squares = splat(0);
    for (int64_t i = 0; norm->centred && i < size; i += LANES)
        sum += load_some(x + i, size - i, 0);
    float centre = *mean = (float)(lanes_sum(sum) / (double)size);
    for (int64_t i = 0; i < size; i += LANES) {
        __builtin_prefetch(x + size + i);
        Floats deviation = load_some(x + i, size - i, centre) - centre;
        squares += deviation * deviation;
    }
    return (float)(1 / sqrt(lanes_sum(squares) / (double)size + norm->epsilon));
}

static void normalize_row(Matrix out, const float *x, const Norm *norm) {
    int64_t size = out.cols;
    float mean, scale = measure_row(&mean, x, size, norm);
    for (int64_t first = 0; first < size; first += PIECE) {
        float piece[PIECE];
        int64_t count = MIN(PIECE, size - first);
        for (int64_t i = 0; i < count; i++)
            piece[i] = (x[first + i] - mean) * scale * norm->weight[first + i];
        if (norm->bias)
            for (int64_t i = 0; i < count; i++)
                piece[i] += norm->bias[first + i];
        row_from_floats(matrix_at(out, 0, first), out.type, piece, count);
    }
}

static void normalize([[maybe_unused]] Device *device, Matrix out, Matrix in, const Norm *norm) {
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++)
        normalize_row(matrix_rows(out, row, 1), matrix_at(in, row, 0), norm);
}

static void norm_backward([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in,
                          const Norm *norm, bool accumulate) {
    int64_t size = in.cols;
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++) {
        const float *x = matrix_at(in, row, 0), *given = matrix_at(out_gradient, row, 0), *weight = norm->weight;
        float *out = matrix_at(in_gradient, row, 0), mean, scale = measure_row(&mean, x, size, norm);
        Floats sum = splat(0), along = splat(0);
        for (int64_t i = 0; i < size; i += LANES) {
            Floats weighted = load_some(given + i, size - i, 0) * load_some(weight + i, size - i, 0);
            sum += weighted;
            along += weighted * (load_some(x + i, size - i, 0) - mean);
        }
        float offset = norm->centred ? (float)(lanes_sum(sum) / (double)size) : 0;
        float share = (float)(lanes_sum(along) / (double)size) * scale * scale;
#pragma omp simd
        for (int64_t i = 0; i < size; i++)
            out[i] = (accumulate ? out[i] : 0) + scale * (given[i] * weight[i] - offset - (x[i] - mean) * share);
    }
}

static void turn_halves(float *restrict turned, const float *x, const float *cosine, const Rope *rope) {
    int half = (int)rope->table.cols / 2;
#pragma omp simd
    for (int i = 0; i < half; i++) {
        float c = cosine[i] * rope->cosine_factor, s = cosine[half + i] * rope->sine_factor;
        turned[i] = x[i] * c - x[i + half] * s;
        turned[i + half] = x[i + half] * c + x[i] * s;
    }
    for (int i = 2 * half; i < rope->head_size; i++)
        turned[i] = x[i];
}

static void turn_neighbours(float *restrict turned, const float *x, const float *cosine, const Rope *rope) {
    int half = (int)rope->table.cols / 2, plain = rope->head_size - 2 * half;
    for (int i = 0; i < plain; i++)
        turned[i] = x[i];
    for (int i = 0, left = plain; i < half; i++, left += 2) {
        float c = cosine[i] * rope->cosine_factor, s = cosine[half + i] * rope->sine_factor;
        turned[left] = x[left] * c - x[left + 1] * s;
        turned[left + 1] = x[left + 1] * c + x[left] * s;
    }
}

static void rotate([[maybe_unused]] Device *device, Matrix out, Matrix in, const Rope *rope) {
    int size = rope->head_size;
    Norm norm = {.weight = rope->norm_weight, .epsilon = rope->norm_epsilon};
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t first = 0; first < in.cols; first += size) {
            const float *cosine = matrix_at(rope->table, rope->positions[row], 0);
            const float *x = matrix_at(in, row, first);
            for (int i = 0; i < size; i += 16)
                __builtin_prefetch(x + 2 * in.stride + i);
            float normed[HEAD_SIZE_MAX], turned[HEAD_SIZE_MAX];
            if (norm.weight) {
                normalize_row(matrix_dense(normed, TYPE_F32, 1, size), x, &norm);
                x = normed;
            }
            if (rope->interleaved)
                turn_neighbours(turned, x, cosine, rope);
            else
                turn_halves(turned, x, cosine, rope);
            row_from_floats(matrix_at(out, row, first), out.type, turned, size);
        }
}

// Runs a statement with `activation` as a constant, if it is the common one.
#define WITH_ACTIVATION(statement)                                                                                     \
    if (activation == ACTIVATION_SILU) {                                                                               \
        const Activation known = ACTIVATION_SILU;                                                                      \
        statement;                                                                                                     \
    } else {                                                                                                           \
        const Activation known = activation;                                                                           \
        statement;                                                                                                     \
    }

// `gated` may be NULL. The next row is `ahead` floats on.
INLINE void activate_piece(float *out, const float *x, const float *gated, int64_t count, int64_t ahead,
                           Activation activation) {
    for (int64_t i = 0; i < count; i += LANES) {
        __builtin_prefetch(x + i + ahead);
        __builtin_prefetch((gated ? gated : x) + i + ahead);
        Floats value = activated(activation, load_some(x + i, count - i, 0));
        store(out + i, gated ? value * load_some(gated + i, count - i, 0) : value);
    }
}

static const float *piece_of(float *buffer, Matrix matrix, int64_t row, int64_t first, int64_t count) {
    for (int64_t i = 0; matrix.type != TYPE_F32 && i < count; i += 32)
        __builtin_prefetch(matrix_at(matrix, row + 1, first + i));
    return row_as_floats(buffer, matrix_at(matrix, row, first), matrix.type, count);
}

static void activate([[maybe_unused]] Device *device, Matrix out, Matrix in, Activation activation) {
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < out.rows; row++)
        for (int64_t first = 0; first < out.cols; first += PIECE) {
            float piece[PIECE], gated_piece[PIECE];
            int64_t count = MIN(PIECE, out.cols - first);
            const float *x = piece_of(piece, in, row, first, count);
            const float *gated = in.cols > out.cols ? piece_of(gated_piece, in, row, out.cols + first, count) : NULL;
            WITH_ACTIVATION(activate_piece(piece, x, gated, count, in.type == TYPE_F32 ? in.stride : 0, known))
            row_from_floats(matrix_at(out, row, first), out.type, piece, count);
        }
}

INLINE void differentiate_piece(float *out, float *gated_out, const float *given, const float *x, const float *gated,
                                int64_t count, Activation activation) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats input = load_some(x + i, count - i, 0), gradient = load_some(given + i, count - i, 0);
        Floats slope = gradient * activated_slope(activation, input), value = activated(activation, input);
        store(out + i, gated ? slope * load_some(gated + i, count - i, 0) : slope);
        store(gated_out + i, gradient * value);
    }
}

static void activate_backward([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in,
                              Activation activation) {
    int64_t cols = out_gradient.cols;
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++)
        for (int64_t first = 0; first < cols; first += PIECE) {
            float piece[PIECE], gated_piece[PIECE], given_piece[PIECE];
            int64_t count = MIN(PIECE, cols - first);
            const float *x = piece_of(piece, in, row, first, count);
            const float *given = piece_of(given_piece, out_gradient, row, first, count);
            const float *gated = in.cols > cols ? piece_of(gated_piece, in, row, cols + first, count) : NULL;
            WITH_ACTIVATION(differentiate_piece(piece, gated_piece, given, x, gated, count, known))
            row_from_floats(matrix_at(in_gradient, row, first), in_gradient.type, piece, count);
            if (gated)
                row_from_floats(matrix_at(in_gradient, row, cols + first), in_gradient.type, gated_piece, count);
        }
}

static void clip([[maybe_unused]] Device *device, Matrix out, Matrix in, float limit, bool backward) {
    PARALLEL_ROWS(in)
    for (int64_t row = 0; row < in.rows; row++) {
        float *to = matrix_at(out, row, 0);
        const float *x = matrix_at(in, row, 0);
#pragma omp simd
        for (int64_t i = 0; i < in.cols; i++)
            to[i] = backward ? clip_gradient(to[i], x[i], limit) : clip_value(x[i], limit);
    }
}

static double typed_dot(Matrix a, Matrix b, int64_t row, int64_t col, int64_t size) {
    if (a.type == TYPE_F32)
        return floats_dot(matrix_at(a, row, col), matrix_at(b, row, col), size);
    double sum = 0;
    for (int64_t first = 0; first < size; first += PIECE) {
        float left[PIECE], right[PIECE];
        int64_t count = MIN(PIECE, size - first);
        row_to_floats(left, matrix_at(a, row, col + first), a.type, count);
        row_to_floats(right, matrix_at(b, row, col + first), b.type, count);
        sum += floats_dot(left, right, count);
    }
    return sum;
}

static void head_dots([[maybe_unused]] Device *device, float *out, Matrix a, Matrix b, int head_size) {
    int64_t heads = a.cols / head_size;
    PARALLEL_ROWS(a)
    for (int64_t row = 0; row < a.rows; row++)
        for (int64_t head = 0; head < heads; head++)
            out[row * heads + head] = (float)typed_dot(a, b, row, head * head_size, head_size);
}

void OF_PATH(install_rows)(Ops *ops) {
    ops->convert = convert;
    ops->norm = normalize;
    ops->rope = rotate;
    ops->activate = activate;
    ops->clip = clip;
    ops->head_dots = head_dots;
    ops->norm_backward = norm_backward;
    ops->activate_backward = activate_backward;
}
