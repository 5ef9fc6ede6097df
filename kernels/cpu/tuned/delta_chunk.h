// What both directions of the gated delta rule do with a chunk of rows, in the terms of math/delta_chunks.h.
#pragma once

#include "kernels/cpu/tuned/activations.h"
#include "kernels/cpu/tuned/delta_rows.h"
#include "kernels/math/delta_chunks.h"

// Longer chunks take more arithmetic, and shorter ones more passes over the state.
enum { CHUNK_ROWS = 32, CHUNK_VECTORS = CHUNK_ROWS / LANES };

typedef struct {
    const Delta *call;
    int64_t first;
    int rows, padded; // the added rows, up to a whole vector and tile, leave the state as it is
} Chunk;

static inline Chunk chunk_of(const Delta *call, int64_t number) {
    int64_t left = call->in.rows - number * CHUNK_ROWS;
    int rows = CLAMP(left, 1, CHUNK_ROWS);
    return (Chunk){call, number * CHUNK_ROWS, rows, round_up(rows, MAX(LANES, TILE_ROWS))};
}

static inline const float *chunk_input(Chunk chunk, int row, int col) {
    return matrix_at(chunk.call->in, chunk.first + row, col);
}

// A head's part of each row is too short for the processor to fetch the next by itself.
static inline void prefetch_rows(Matrix matrix, Chunk chunk, int col, int size) {
    for (int row = 0; row < chunk.rows; row++)
        for (size_t byte = 0; byte < size * type_bytes(matrix.type); byte += 64)
            __builtin_prefetch((char *)matrix_at(matrix, chunk.first + row, col) + byte, 0, 2);
}

// A head's queries, keys or values.
typedef struct {
    alignas(64) Row filter[DELTA_TAPS_MAX]; // by age
    Row convolved[CHUNK_ROWS], x[CHUNK_ROWS];
    float unit_factors[CHUNK_ROWS];
    float length; // that they are scaled to; 0 for values
    int col, size;
} Stream;

static inline void stream_start(Stream *stream, const DeltaRule *rule, int col, int size, float length) {
    stream->col = col;
    stream->size = size;
    stream->length = length;
    for (int age = 0; age < rule->taps; age++)
        for (int i = 0; i < round_up(size, LANES); i++)
            stream->filter[age][i] = i < size ? rule->filter[(col + i + 1) * rule->taps - 1 - age] : 0;
}

static inline void stream_mix(Stream *stream, Chunk chunk) {
    const Delta *call = chunk.call;
    const float *tail = call->start ? call->state + delta_tail_offset(call->rule) : NULL;
    const float *inputs[DELTA_TAPS_MAX + CHUNK_ROWS], **of_rows = inputs + DELTA_TAPS_MAX;
    int size = stream->size, taps = call->rule->taps;
    for (int row = 1 - taps; row < chunk.rows; row++)
        of_rows[row] = delta_input_row(call->in, call->rule, tail, chunk.first + row);
    for (int row = 0; row < chunk.rows; row++) {
        Floats squares = splat(0);
        for (int i = 0; i < size; i += LANES) {
            Floats sum = splat(0);
            for (int age = 0; age < taps && of_rows[row - age]; age++)
                sum += load(&stream->filter[age][i]) * load_some(of_rows[row - age] + stream->col + i, size - i, 0);
            Floats x = activated(ACTIVATION_SILU, sum);
            squares += x * x;
            store(&stream->convolved[row][i], sum);
            store(&stream->x[row][i], x);
        }
        if (stream->length)
            stream->unit_factors[row] = delta_unit_factor((float)lanes_sum(squares));
    }
    if (stream->length)
        rows_scale(stream->x, stream->x, stream->unit_factors, stream->length, chunk.rows, size);
    memset(stream->x + chunk.rows, 0, (chunk.padded - chunk.rows) * sizeof(Row));
}

// What the value heads of one key head share.
typedef struct {
    Stream queries, keys;
    Row turned_keys[DELTA_SIZE_MAX], overlaps[CHUNK_ROWS], matches[CHUNK_ROWS]; // K^T, K K^T and Q K^T
} KeyHead;

static inline void key_head_start(KeyHead *shared, const DeltaRule *rule, int value_head) {
    DeltaCols cols = delta_cols(rule, value_head);
    stream_start(&shared->queries, rule, cols.queries, rule->key_size, delta_query_length(rule));
    stream_start(&shared->keys, rule, cols.keys, rule->key_size, 1);
}

static inline void mix_keys(KeyHead *shared, Chunk chunk) {
    int size = shared->keys.size;
    stream_mix(&shared->keys, chunk);
    rows_transpose(shared->turned_keys, shared->keys.x, chunk.padded, size);
    rows_multiply(shared->overlaps, 0, shared->keys.x, AS_IS, shared->turned_keys, chunk.padded, chunk.padded, size);
}

// After the keys.
static inline void mix_queries(KeyHead *shared, Chunk chunk) {
    stream_mix(&shared->queries, chunk);
    rows_multiply(shared->matches, 0, shared->queries.x, AS_IS, shared->turned_keys, chunk.padded, chunk.padded,
                  shared->keys.size);
}

// Of one value head.
typedef struct {
    alignas(64) Row decays[CHUNK_ROWS]; // D
    Row solve[CHUNK_ROWS], reach[CHUNK_ROWS];
    float since_start[CHUNK_ROWS], until_end[CHUNK_ROWS];
} Squares;

// to = from * D
static inline void apply_decays(Row *to, Row *from, const Squares *squares, Chunk chunk) {
    for (int row = 0; row < chunk.padded; row++)
        for (int col = 0; col < chunk.padded; col += LANES)
            store(&to[row][col], load(&from[row][col]) * load(&squares->decays[row][col]));
}

// All but `reach`.
static inline void fill_squares(Squares *squares, const KeyHead *shared, Chunk chunk, int head) {
    const DeltaRule *rule = chunk.call->rule;
    DeltaCols cols = delta_cols(rule, head);
    Ints lanes;
    for (int i = 0; i < LANES; i++)
        lanes[i] = i;
    // Summed from each column's own row on: a difference of two running sums would lose small decays after a large one.
    Floats logs[CHUNK_VECTORS] = {0};
    float total = 0;
    for (int row = 0; row < chunk.padded; row++) {
        bool inside = row < chunk.rows;
        float log_decay = inside ? delta_log_decay(rule, head, *chunk_input(chunk, row, cols.steps)) : 0;
        float strength = inside ? activation_apply(ACTIVATION_SIGMOID, *chunk_input(chunk, row, cols.strengths)) : 0;
        squares->since_start[row] = total += log_decay;
        for (int vector = 0, left = 0; left < chunk.padded; vector++, left += LANES) {
            Ints col = lanes + left;
            logs[vector] += choose(col < row, splat(log_decay), splat(0));
            store(&squares->decays[row][left], choose(col <= row, exponential(logs[vector]), splat(0)));
            Floats sum = choose(col == row, splat(1), splat(0));
            for (int earlier = left; earlier < row; earlier++)
                sum -= shared->overlaps[row][earlier] * load(&squares->solve[earlier][left]);
            store(&squares->solve[row][left], strength * sum);
        }
    }
    apply_decays(squares->solve, squares->solve, squares, chunk);
    for (int row = 0; row < chunk.padded; row += LANES) {
        store(&squares->since_start[row], exponential(load(&squares->since_start[row])));
        store(&squares->until_end[row], load(&squares->decays[chunk.padded - 1][row]));
    }
}

// `spare` is a chunk's worth of rows.
static inline void find_writes(Row *writes, Row *spare, Row *state, Stream *values, KeyHead *shared, Squares *squares,
                               Chunk chunk) {
    stream_mix(values, chunk);
    rows_multiply(spare, 0, shared->keys.x, AS_IS, state, chunk.padded, values->size, shared->keys.size);
    for (int row = 0; row < chunk.padded; row++)
        for (int col = 0; col < values->size; col += LANES)
            store(&spare[row][col], load(&values->x[row][col]) - squares->since_start[row] * load(&spare[row][col]));
    rows_multiply(writes, 0, squares->solve, LOWER, spare, chunk.padded, values->size, chunk.padded);
}

// Fills `reach` too.
static inline void find_reads(Row *reads, Row *state, Row *writes, KeyHead *shared, Squares *squares, Chunk chunk) {
    int size = chunk.call->rule->value_size;
    apply_decays(squares->reach, shared->matches, squares, chunk);
    rows_multiply(reads, 0, shared->queries.x, AS_IS, state, chunk.padded, size, shared->keys.size);
    rows_scale(reads, reads, squares->since_start, 1, chunk.padded, size);
    rows_multiply(reads, 1, squares->reach, LOWER, writes, chunk.padded, size, chunk.padded);
}

static inline void advance(Row *state, Row *spare, Row *writes, KeyHead *shared, const Squares *squares, Chunk chunk) {
    int size = chunk.call->rule->value_size;
    rows_scale(spare, writes, squares->until_end, 1, chunk.rows, size);
    rows_multiply(state, squares->since_start[chunk.rows - 1], shared->keys.x, TRANSPOSED, spare, shared->keys.size,
                  size, chunk.rows);
}

static inline float norm_factor(const float *read, const DeltaRule *rule) {
    return 1 / sqrtf(row_dot(read, read, rule->value_size) / (float)rule->value_size + rule->norm_epsilon);
}
