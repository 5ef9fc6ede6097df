// The gated delta rule's backward pass. A task takes one key head and its value heads: forwards, keeping each chunk's
// state and writes, and then backwards.
#include <omp.h>

#include "kernels/cpu/tuned/path.h"

#ifndef PAIRS
#include "kernels/cpu/tuned/delta_chunk.h"

// The gradient of what was convolved, for the latest rows that the walk has passed, by row modulo their count.
typedef Row Later[DELTA_TAPS_MAX];

typedef struct {
    Stream values;
    Later later_values;
    Row of_state[DELTA_SIZE_MAX];
    float of_log_decay; // of the row after this chunk
} ValueHead;

// One thread's. The heads are followed by each chunk's and head's kept rows.
typedef struct {
    KeyHead shared;
    Squares squares;
    Later later_queries, later_keys;
    Row of_reads[CHUNK_ROWS], of_values[CHUNK_ROWS], of_reach[CHUNK_ROWS], of_overlap[CHUNK_ROWS];
    Row of_queries[CHUNK_ROWS], of_reading[CHUNK_ROWS], of_writing[CHUNK_ROWS];
    Row query_sums[CHUNK_ROWS], key_sums[CHUNK_ROWS]; // over the value heads
    Row spare[CHUNK_ROWS], turned[DELTA_SIZE_MAX];
    ValueHead heads[];
} Work;

typedef struct {
    Row *writes, *state; // before the chunk
} Kept;

typedef struct {
    Matrix in, out;
} Gradients;

static int group_of(const DeltaRule *rule) {
    return rule->value_heads / rule->key_heads;
}

static int state_rows(const DeltaRule *rule) {
    return round_up(rule->key_size, LANES);
}

static Kept kept_at(Work *work, const DeltaRule *rule, int64_t chunk, int member) {
    Row *rows =
        (Row *)&work->heads[group_of(rule)] + (chunk * group_of(rule) + member) * (CHUNK_ROWS + state_rows(rule));
    return (Kept){rows, rows + CHUNK_ROWS};
}

static size_t thread_bytes(const DeltaRule *rule, int64_t rows) {
    size_t kept_bytes = divide_up(rows, CHUNK_ROWS) * (CHUNK_ROWS + state_rows(rule)) * sizeof(Row);
    return sizeof(Work) + group_of(rule) * (sizeof(ValueHead) + kept_bytes);
}

static int thread_count(const DeltaRule *rule) {
    return MIN(omp_get_max_threads(), rule->key_heads);
}

size_t OF_PATH(delta_backward_bytes)(const DeltaRule *rule, int64_t rows) {
    return thread_count(rule) * thread_bytes(rule, rows);
}

// Each head's `of_state` holds its state meanwhile.
static void walk_forwards(Work *work, const Delta *call, int first_head) {
    const DeltaRule *rule = call->rule;
    for (int64_t number = 0; number * CHUNK_ROWS < call->in.rows; number++) {
        Chunk chunk = chunk_of(call, number);
        prefetch_rows(call->in, chunk, work->shared.keys.col, rule->key_size);
        mix_keys(&work->shared, chunk);
        for (int i = 0; i < group_of(rule); i++) {
            ValueHead *head = &work->heads[i];
            Kept kept = kept_at(work, rule, number, i);
            memcpy(kept.state, head->of_state, state_rows(rule) * sizeof(Row));
            prefetch_rows(call->in, chunk, head->values.col, rule->value_size);
            fill_squares(&work->squares, &work->shared, chunk, first_head + i);
            find_writes(kept.writes, work->spare, head->of_state, &head->values, &work->shared, &work->squares, chunk);
            advance(head->of_state, work->spare, kept.writes, &work->shared, &work->squares, chunk);
        }
    }
}

// Turns the reads into their gradient, and gives the gates'.
static void gate_backward(Row *reads, Gradients gradients, Chunk chunk, int head) {
    const DeltaRule *rule = chunk.call->rule;
    int size = rule->value_size, gates = delta_cols(rule, head).gates;
    for (int row = 0; row < chunk.rows; row++) {
        const float *given = matrix_at(gradients.out, chunk.first + row, head * size);
        float *read = reads[row], *of_gates = matrix_at(gradients.in, chunk.first + row, gates);
        float factor = norm_factor(read, rule);
        Row of_normed;
        for (int i = 0; i < size; i += LANES) {
            Floats weighted = load_some(given + i, size - i, 0) * load_some(rule->norm_weight + i, size - i, 0);
            Floats gate = load_some(chunk_input(chunk, row, gates + i), size - i, 0);
            store(of_normed + i, weighted * activated(ACTIVATION_SILU, gate));
            store_some(of_gates + i, size - i,
                       weighted * load(read + i) * factor * activated_slope(ACTIVATION_SILU, gate));
        }
        float along = row_dot(of_normed, read, size) * factor * factor / (float)size;
        for (int i = 0; i < size; i += LANES)
            store(read + i, (load(of_normed + i) - load(read + i) * along) * factor);
    }
    memset(reads + chunk.rows, 0, (chunk.padded - chunk.rows) * sizeof(Row));
}

// From the gradient of the stream's rows to that of its inputs.
static void stream_backward(Matrix in_gradient, Row *later, Row *given, const Stream *stream, Chunk chunk) {
    int size = stream->size, taps = chunk.call->rule->taps;
    float length = stream->length;
    for (int row = chunk.rows - 1; row >= 0; row--) {
        float factor = length ? stream->unit_factors[row] * length : 1;
        float along = length ? row_dot(given[row], stream->x[row], size) / (length * length) : 0;
        float *out = matrix_at(in_gradient, chunk.first + row, stream->col);
        for (int i = 0; i < size; i += LANES) {
            store(&later[row % DELTA_TAPS_MAX][i],
                  factor * (load(&given[row][i]) - load(&stream->x[row][i]) * along) *
                      activated_slope(ACTIVATION_SILU, load(&stream->convolved[row][i])));
            Floats sum = splat(0);
            for (int age = 0; age < taps; age++)
                sum += load(&stream->filter[age][i]) * load(&later[(unsigned)(row + age) % DELTA_TAPS_MAX][i]);
            store_some(out + i, size - i, sum);
        }
    }
}
static_assert(CHUNK_ROWS % DELTA_TAPS_MAX == 0, "a row's place in Later is the same from the chunk's start");

static void find_of_values(Work *work, Row *of_state, Chunk chunk) {
    int rows = chunk.padded, size = chunk.call->rule->value_size;
    Row *of_writes = work->spare;
    rows_multiply(of_writes, 0, work->shared.keys.x, AS_IS, of_state, rows, size, work->shared.keys.size);
    rows_scale(of_writes, of_writes, work->squares.until_end, 1, rows, size);
    rows_multiply(of_writes, 1, work->squares.reach, LOWER | TRANSPOSED, work->of_reads, rows, size, rows);
    rows_multiply(work->of_values, 0, work->squares.solve, LOWER | TRANSPOSED, of_writes, rows, size, rows);
}

// `own` gets the diagonal that `of_reach` drops. `of_overlap` gets the opposite sign, which both its uses have.
static void find_of_squares(Work *work, float *own, Row *writes, Chunk chunk) {
    int rows = chunk.padded, size = chunk.call->rule->value_size;
    rows_transpose(work->turned, writes, rows, size);
    rows_multiply(work->of_reach, 0, work->of_reads, AS_IS, work->turned, rows, rows, size);
    rows_multiply(work->of_overlap, 0, work->of_values, AS_IS, work->turned, rows, rows, size);
    apply_decays(work->of_reach, work->of_reach, &work->squares, chunk);
    apply_decays(work->of_overlap, work->of_overlap, &work->squares, chunk);
    for (int row = 0; row < rows; row++) {
        for (int col = 0; col < row; col += LANES)
            store(&work->of_overlap[row][col], -load(&work->of_overlap[row][col]));
        own[row] = work->of_reach[row][row];
        work->of_reach[row][row] = work->of_overlap[row][row] = 0;
    }
}

// Gives the gradients of the queries and of the keys in both their uses, and moves `of_state` back past the chunk.
static void find_of_keys(Work *work, Row *of_state, Kept kept, Chunk chunk) {
    int rows = chunk.padded, size = chunk.call->rule->key_size, value_size = chunk.call->rule->value_size;
    Row *queries = work->shared.queries.x, *keys = work->shared.keys.x;
    const float *since_start = work->squares.since_start;
    rows_transpose(work->turned, of_state, size, value_size);
    rows_scale(work->spare, kept.writes, work->squares.until_end, 1, rows, value_size);
    rows_multiply(work->of_writing, 0, work->spare, AS_IS, work->turned, rows, size, value_size);
    rows_multiply(work->of_writing, 1, work->of_reach, LOWER | TRANSPOSED, queries, rows, size, rows);
    rows_multiply(work->of_writing, 1, work->of_overlap, LOWER | TRANSPOSED, keys, rows, size, rows);

    rows_transpose(work->turned, kept.state, size, value_size);
    rows_scale(work->spare, work->of_reads, since_start, 1, rows, value_size);
    rows_multiply(work->of_queries, 0, work->spare, AS_IS, work->turned, rows, size, value_size);
    rows_multiply(work->of_queries, 1, work->of_reach, LOWER, keys, rows, size, rows);
    rows_multiply(of_state, since_start[rows - 1], queries, TRANSPOSED, work->spare, size, value_size, rows);

    rows_scale(work->spare, work->of_values, since_start, -1, rows, value_size);
    rows_multiply(work->of_reading, 0, work->spare, AS_IS, work->turned, rows, size, value_size);
    rows_multiply(work->of_reading, 1, work->of_overlap, LOWER, keys, rows, size, rows);
    rows_multiply(of_state, 1, keys, TRANSPOSED, work->spare, size, value_size, rows);
}

// Adds one value head's share to the sums, and gives the gradients of its strengths and steps.
static void gather(Matrix in_gradient, Work *work, const float *own, float of_log_decay, Chunk chunk, int head) {
    const DeltaRule *rule = chunk.call->rule;
    DeltaCols cols = delta_cols(rule, head);
    for (int row = chunk.rows - 1; row >= 0; row--) {
        Floats taken = splat(0), given = splat(0);
        for (int i = 0; i < rule->key_size; i += LANES) {
            Floats query = load(&work->shared.queries.x[row][i]), key = load(&work->shared.keys.x[row][i]);
            Floats of_query = load(&work->of_queries[row][i]), of_reading = load(&work->of_reading[row][i]);
            Floats of_writing = load(&work->of_writing[row][i]);
            taken += query * of_query + key * of_reading;
            given += key * of_writing;
            store(&work->query_sums[row][i], load(&work->query_sums[row][i]) + of_query + own[row] * key);
            store(&work->key_sums[row][i], load(&work->key_sums[row][i]) + of_reading + of_writing + own[row] * query);
        }
        const float *in = chunk_input(chunk, row, 0);
        float *out = matrix_at(in_gradient, chunk.first + row, 0);
        of_log_decay += (float)lanes_sum(taken - given);
        out[cols.steps] = delta_step_gradient(rule, head, in[cols.steps], of_log_decay);
        out[cols.strengths] = delta_strength_gradient(
            in[cols.strengths], (float)lanes_sum(given) + own[row] * work->shared.matches[row][row]);
    }
}

static float states_dot(Row *a, Row *b, const DeltaRule *rule) {
    Floats sums[DELTA_SIZE_MAX / LANES] = {0}, sum = splat(0);
    for (int row = 0; row < rule->key_size; row++)
        for (int col = 0; col < rule->value_size; col += LANES)
            sums[col / LANES] += load(&a[row][col]) * load(&b[row][col]);
    for (size_t i = 0; i < G_N_ELEMENTS(sums); i++)
        sum += sums[i];
    return (float)lanes_sum(sum);
}

static void chunk_backward(Gradients gradients, Work *work, ValueHead *own_head, Kept kept, Chunk chunk, int head) {
    const DeltaRule *rule = chunk.call->rule;
    int size = rule->value_size;
    float own[CHUNK_ROWS] = {0};
    prefetch_rows(chunk.call->in, chunk, delta_cols(rule, head).gates, size);
    fill_squares(&work->squares, &work->shared, chunk, head);
    prefetch_rows(gradients.out, chunk, head * size, size);
    find_reads(work->of_reads, kept.state, kept.writes, &work->shared, &work->squares, chunk);
    gate_backward(work->of_reads, gradients, chunk, head);
    prefetch_rows(chunk.call->in, chunk, own_head->values.col, size);
    find_of_values(work, own_head->of_state, chunk);
    find_of_squares(work, own, kept.writes, chunk);
    find_of_keys(work, own_head->of_state, kept, chunk);
    gather(gradients.in, work, own, own_head->of_log_decay, chunk, head);
    own_head->of_log_decay = states_dot(kept.state, own_head->of_state, rule);
    stream_mix(&own_head->values, chunk);
    stream_backward(gradients.in, own_head->later_values, work->of_values, &own_head->values, chunk);
}

static void run_task(Gradients gradients, Work *work, const Delta *call, int first_head) {
    const DeltaRule *rule = call->rule;
    memset(work, 0, thread_bytes(rule, 0));
    key_head_start(&work->shared, rule, first_head);
    for (int i = 0; i < group_of(rule); i++)
        stream_start(&work->heads[i].values, rule, delta_cols(rule, first_head + i).values, rule->value_size, 0);
    walk_forwards(work, call, first_head);
    for (int i = 0; i < group_of(rule); i++)
        memset(work->heads[i].of_state, 0, sizeof work->heads[i].of_state);
    for (int64_t number = divide_up(call->in.rows, CHUNK_ROWS) - 1; number >= 0; number--) {
        Chunk chunk = chunk_of(call, number);
        prefetch_rows(call->in, chunk, work->shared.keys.col, rule->key_size);
        prefetch_rows(call->in, chunk, work->shared.queries.col, rule->key_size);
        mix_keys(&work->shared, chunk);
        mix_queries(&work->shared, chunk);
        memset(work->query_sums, 0, sizeof work->query_sums);
        memset(work->key_sums, 0, sizeof work->key_sums);
        for (int i = 0; i < group_of(rule); i++)
            chunk_backward(gradients, work, &work->heads[i], kept_at(work, rule, number, i), chunk, first_head + i);
        stream_backward(gradients.in, work->later_queries, work->query_sums, &work->shared.queries, chunk);
        stream_backward(gradients.in, work->later_keys, work->key_sums, &work->shared.keys, chunk);
    }
}

void OF_PATH(delta_backward)([[maybe_unused]] Device *device, Matrix in_gradient, Matrix out_gradient,
                             const Delta *call) {
    const DeltaRule *rule = call->rule;
    size_t bytes = thread_bytes(rule, call->in.rows);
#pragma omp parallel for schedule(dynamic) num_threads(thread_count(rule))
    for (int head = 0; head < rule->key_heads; head++)
        run_task((Gradients){in_gradient, out_gradient}, (Work *)((char *)call->work + omp_get_thread_num() * bytes),
                 call, head * group_of(rule));
    int padding = delta_cols(rule, 0).padding;
    for (int64_t row = 0; row < in_gradient.rows; row++)
        memset(matrix_at(in_gradient, row, padding), 0, (in_gradient.cols - padding) * sizeof(float));
}
#endif
