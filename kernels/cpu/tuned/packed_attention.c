// Attention over a packed layer, as math/packed_attention.h describes it. A task takes one stretch for some heads of a
// KV head: it decodes a tile of tokens into the first-level cache, and all its heads then meet that.
#include "kernels/cpu/tuned/blocks.h"
#include "kernels/cpu/tuned/packed_blocks.h"
#include "kernels/cpu/tuned/path.h"

enum {
    STRETCH_SLOTS = 1024,
    TASK_HEADS = 8,
    STEP_ROWS = LANES == 16 ? 4 : 3, // whose sums are in registers together
    SPAN_TOKENS = SPAN * LANES,
    TILE_TOKENS_MAX = PER_WORD * SPAN_TOKENS,
};

typedef struct {
    const PackedAttention *call;
    const Stretches *work;
    int index, kv_head, first_head, heads, size;
    SlotStretch stretch;
    int tokens; // the stretch's slots, rounded up to any tile's
    BlockTokens blocks[STRETCH_SLOTS / BLOCK_TOKENS];
    float weights[TASK_HEADS][STRETCH_SLOTS]; // scores at first
} Task;

INLINE Floats add_product(Floats sum, Floats a, Floats b, bool pairs) {
    return pairs ? multiply_add(sum, a, b) : sum + a * b;
}

// sums[row] = the sum over k of words[row * depth + k] * tile[k]
INLINE void multiply_rows(SpanRow *sums, const uint32_t *words, int rows, const SpanRow *tile, int depth, bool pairs,
                          const uint8_t *upcoming) {
    SpanRow own[STEP_ROWS] = {0};
    UNROLLED_BY(2)
    for (int k = 0; k < depth; k++) {
        __builtin_prefetch(upcoming + k * sizeof(Unit));
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int v = 0; v < SPAN; v++)
                own[row][v] =
                    add_product(own[row][v], (Floats)(words[row * depth + k] + (Words){0}), tile[k][v], pairs);
        }
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int v = 0; v < SPAN; v++)
            sums[row][v] = own[row][v];
    }
}

// sums[row * depth + k] += the sum over the tile's vectors of weights[row] * tile[k], lane by lane
INLINE void mix_rows(Floats *restrict sums, const SpanRow *restrict weights, int rows, const SpanRow *restrict tile,
                     int depth, bool pairs, const uint8_t *upcoming) {
    for (int k = 0; k < depth; k++) {
        __builtin_prefetch(upcoming + k * sizeof(Unit));
        UNROLLED
        for (int row = 0; row < rows; row++) {
            Floats sum = sums[row * depth + k];
            UNROLLED
            for (int v = 0; v < SPAN; v++)
                sum = add_product(sum, weights[row][v], tile[k][v], pairs);
            sums[row * depth + k] = sum;
        }
    }
}

// Runs a call with as many of the `left` rows as a step takes, as the constant `rows`.
#define WITH_COUNT(count, call)                                                                                        \
    if (left >= (count) && (count) <= STEP_ROWS) {                                                                     \
        const int rows = count;                                                                                        \
        call;                                                                                                          \
    } else
#define WITH_ROWS(call)                                                                                                \
    WITH_COUNT(4, call) WITH_COUNT(3, call) WITH_COUNT(2, call) WITH_COUNT(1, call) {                                  \
    }

static void multiply(SpanRow *sums, const uint32_t *words, int count, const SpanRow *tile, int depth, bool pairs,
                     const uint8_t *upcoming) {
    for (int row = 0, left = count; left > 0; row += STEP_ROWS, left -= STEP_ROWS)
        if (PER_WORD == 2 && pairs) {
            WITH_ROWS(multiply_rows(sums + row, words + row * depth, rows, tile, depth, true, upcoming))
        } else {
            WITH_ROWS(multiply_rows(sums + row, words + row * depth, rows, tile, depth, false, upcoming))
        }
}

static void mix(Floats *sums, const SpanRow *weights, int count, const SpanRow *tile, int depth, bool pairs,
                const uint8_t *upcoming) {
    for (int row = 0, left = count; left > 0; row += STEP_ROWS, left -= STEP_ROWS)
        if (PER_WORD == 2 && pairs) {
            WITH_ROWS(mix_rows(sums + row * depth, weights + row, rows, tile, depth, true, upcoming))
        } else {
            WITH_ROWS(mix_rows(sums + row * depth, weights + row, rows, tile, depth, false, upcoming))
        }
}

static void find_tokens(Task *task) {
    const PackedLayer *layer = &task->call->layer;
    PackedStrip strip = strip_of(layer->shape, layer->cells, task->stretch.kind);
    PositionSpan span = strip_span(layer->shape, task->stretch.kind, layer->length);
    // Positions rise with the slots, and fall back once, after the newest.
    int32_t first = (int32_t)strip_position(&strip, task->stretch.first, span.end),
            count = (int32_t)task->stretch.count;
    int32_t lowest = (int32_t)span.first, end = (int32_t)span.end, slots = (int32_t)strip.slots;
    bool has_signs = false;
    for (int cell = 0; task->stretch.kind == STRIP_CODED && cell < packed_cell_count(layer); cell++)
        has_signs |= layer->cells[cell].format.kind == FORMAT_FITTED;
    for (int block = 0; block < task->tokens / BLOCK_TOKENS; block++) {
        for (int32_t token = 0, slot = block * BLOCK_TOKENS; token < BLOCK_TOKENS; token++, slot++) {
            int32_t position = first + slot - (first + slot < end ? 0 : slots);
            task->blocks[block].positions[token] = slot < count && position >= lowest ? position : -1;
        }
        if (has_signs)
            find_signs(&task->blocks[block], task->size);
    }
}

static Packing packing_for(const Task *task, const Reader *reader, Packing pairs) {
    return task->call->type == TYPE_BF16 && reader_has_pairs(reader) ? pairs : ONE_FLOAT;
}

static int tile_tokens(Packing packing) {
    return packing == TOKEN_PAIR ? 2 * SPAN_TOKENS : SPAN_TOKENS;
}

static int tile_depth(const Task *task, Packing packing) {
    return packing == CHANNEL_PAIR ? task->size / 2 : task->size;
}

// Gives the first bytes that it has not asked for. Products fetch those, so that memory stays busy meanwhile.
static const uint8_t *decode_tile(SpanRow *tile, float *factors, const Task *task, const Reader *reader, int first,
                                  Packing packing) {
    int tokens = tile_tokens(packing), per_word = tokens / SPAN_TOKENS, depth = tile_depth(task, packing);
    for (int token = 0; token < tokens; token += BLOCK_TOKENS) {
        float *out = (float *)tile + token / per_word;
        if (first + token < task->stretch.count) {
            decode_block(out, factors + token, reader, &task->blocks[(first + token) / BLOCK_TOKENS],
                         task->stretch.first + first + token, packing);
            continue;
        }
        memset(factors + token, 0, BLOCK_TOKENS * sizeof *factors);
        for (int k = 0; k < depth; k++)
            for (int v = 0; v < BLOCK_FLOATS / per_word; v++)
                store(out + (k * SPAN + v) * LANES, splat(0));
    }
    return reader->strip.bytes + (task->stretch.first + first + tokens) / 8 * reader->strip.record_bits + FETCH_AHEAD;
}

static void floats_to_words(uint32_t *words, const float *values, int count, Packing packing) {
    row_from_floats(words, packing == ONE_FLOAT ? TYPE_F32 : TYPE_BF16, values, count);
}

INLINE Ints positions_at(const Task *task, int token) {
    return (Ints)load(task->blocks[token / BLOCK_TOKENS].positions + token % BLOCK_TOKENS);
}

// The rows of the RoPE table for a tile's tokens, as its columns.
static void load_angles(SpanRow *angles, const Task *task, int first) {
    Matrix table = task->call->rope.table;
    for (int v = 0; v < SPAN; v++)
        for (int col = 0, token = first + v * LANES; col < table.cols; col += LANES) {
            Ints positions = positions_at(task, token);
            positions &= positions >= 0;
            Floats square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] =
                    load_some((const float *)table.data + positions[i] * table.stride + col, table.cols - col, 0);
            transpose_square(square);
            for (int i = 0; i < LANES; i++)
                angles[col + i][v] = square[i];
        }
}

static void turn_keys(SpanRow *keys, const Task *task, const PackedCell *cell, const float *factors, int first) {
    Rope rope = task->call->rope;
    SpanRow angles[HEAD_SIZE_MAX];
    load_angles(angles, task, first);
    for (int row = 0; row < task->size; row++)
        for (int v = 0; v < SPAN; v++)
            keys[row][v] = keys[row][v] * load(factors + v * LANES) + cell->centre[row];
    for (int i = 0, pairs = (int)rope.table.cols / 2; i < pairs; i++) {
        RopePair pair = rope_pair(i, pairs, task->size, rope.interleaved);
        for (int v = 0; v < SPAN; v++) {
            Floats left = keys[pair.left][v], right = keys[pair.right][v];
            keys[pair.left][v] = left * angles[i][v] - right * angles[pairs + i][v];
            keys[pair.right][v] = right * angles[i][v] + left * angles[pairs + i][v];
        }
    }
}

static void add_scores(Task *task, int part) {
    const PackedCell *cell = &task->call->layer.cells[task->kv_head + part];
    Reader reader;
    reader_start(&reader, strip_of(task->call->layer.shape, cell, task->stretch.kind));
    Packing packing = packing_for(task, &reader, CHANNEL_PAIR);
    bool restores = cell_is_before_rope(cell), pairs = packing != ONE_FLOAT;
    int size = task->size, depth = tile_depth(task, packing);
    uint32_t queries[TASK_HEADS * HEAD_SIZE_MAX], inverse[HEAD_SIZE_MAX * HEAD_SIZE_MAX];
    for (int head = 0; head < task->heads; head++)
        floats_to_words(queries + head * (restores ? size : depth),
                        stretches_query(task->work, task->stretch.kind == STRIP_CODED, task->first_head + head) +
                            part * size,
                        size, restores ? ONE_FLOAT : packing);
    if (restores)
        floats_to_words(inverse, cell->inverse, size * size, packing);
    for (int first = 0; first < task->stretch.count; first += SPAN_TOKENS) {
        SpanRow tile[HEAD_SIZE_MAX], keys[HEAD_SIZE_MAX], scores[TASK_HEADS];
        float factors[SPAN_TOKENS];
        const uint8_t *upcoming = decode_tile(tile, factors, task, &reader, first, packing);
        if (restores) {
            multiply(keys, inverse, size, tile, depth, pairs, upcoming);
            turn_keys(keys, task, cell, factors, first);
            multiply(scores, queries, task->heads, keys, size, false, upcoming);
        } else {
            multiply(scores, queries, task->heads, tile, depth, pairs, upcoming);
        }
        for (int head = 0; head < task->heads; head++)
            for (int v = 0; v < SPAN; v++) {
                float *to = task->weights[head] + first + v * LANES;
                store(to, load(to) + (restores ? scores[head][v] : scores[head][v] * load(factors + v * LANES)));
            }
    }
}

static void weigh_scores(Task *task, int head) {
    float *weights = task->weights[head],
          *partial = stretches_partial(task->work, task->first_head + head, task->index);
    Floats highest = splat(-1e30f), sum = splat(0);
    for (int token = 0; token < task->tokens; token += LANES)
        highest = maximum(highest, choose(positions_at(task, token) >= 0, load(weights + token), splat(-1e30f)));
    float max = partial[PARTIAL_MAX] = lanes_max(highest);
    for (int token = 0; token < task->tokens; token += LANES) {
        Floats weight = choose(positions_at(task, token) >= 0, power_of_two(load(weights + token) - max), splat(0));
        store(weights + token, weight);
        sum += weight;
    }
    partial[PARTIAL_SUM] = (float)lanes_sum(sum);
}

static Floats weight_words(const float *weights, const float *factors, int vector, Packing packing) {
    if (PER_WORD == 1 || packing == ONE_FLOAT)
        return load(weights + vector * LANES) * load(factors + vector * LANES);
    Floats both[2];
    for (int i = 0; i < 2; i++)
        both[i] = load(weights + (2 * vector + i) * LANES) * load(factors + (2 * vector + i) * LANES);
    return to_words(both);
}

static void mix_values(const Task *task, int part) {
    const PackedLayer *layer = &task->call->layer;
    Reader reader;
    reader_start(&reader, strip_of(layer->shape, &layer->cells[packed_value_cell(layer, task->kv_head, part)],
                                   task->stretch.kind));
    Packing packing = packing_for(task, &reader, TOKEN_PAIR);
    int size = task->size, count = task->heads * size;
    Floats sums[TASK_HEADS * HEAD_SIZE_MAX];
    memset(sums, 0, round_up(count, LANES) * sizeof *sums);
    for (int first = 0; first < task->stretch.count; first += tile_tokens(packing)) {
        SpanRow tile[HEAD_SIZE_MAX], weights[TASK_HEADS];
        float factors[TILE_TOKENS_MAX];
        const uint8_t *upcoming = decode_tile(tile, factors, task, &reader, first, packing);
        for (int head = 0; head < task->heads; head++)
            for (int v = 0; v < SPAN; v++)
                weights[head][v] = weight_words(task->weights[head] + first, factors, v, packing);
        mix(sums, weights, task->heads, tile, size, packing != ONE_FLOAT, upcoming);
    }
    float mixed[TASK_HEADS * HEAD_SIZE_MAX];
    sum_each(mixed, sums, count);
    for (int head = 0; head < task->heads; head++)
        memcpy(stretches_partial(task->work, task->first_head + head, task->index) + PARTIAL_VALUES + part * size,
               mixed + head * size, size * sizeof *mixed);
}

static void run_task(const PackedAttention *call, const Stretches *work, int index, int kv_head, int first_in_group) {
    int group = call->heads / call->layer.key_cells;
    Task task;
    task.call = call;
    task.work = work;
    task.index = index;
    task.kv_head = kv_head;
    task.first_head = kv_head * group + first_in_group;
    task.heads = MIN(TASK_HEADS, group - first_in_group);
    task.size = call->layer.shape.size;
    task.stretch = stretch_at(work, &call->layer, index);
    task.tokens = (int)round_up(task.stretch.count, TILE_TOKENS_MAX);
    find_tokens(&task);
    for (int head = 0; head < task.heads; head++)
        memset(task.weights[head], 0, task.tokens * sizeof(float));
    for (int part = 0; part < packed_key_parts(&call->layer); part++)
        add_scores(&task, part);
    for (int head = 0; head < task.heads; head++)
        weigh_scores(&task, head);
    for (int part = 0; part < packed_value_parts(&call->layer); part++)
        mix_values(&task, part);
}

static void enter_query(const PackedAttention *call, const Stretches *work, int head, int part) {
    const PackedCell *cell = &call->layer.cells[head / (call->heads / call->layer.key_cells) + part];
    int size = call->layer.shape.size;
    const float *query = matrix_at(call->queries, 0, head * work->query_size + part * size);
    bool folds = cell->inverse && !cell_is_before_rope(cell);
    float x[HEAD_SIZE_MAX];
    for (int i = 0; i < size; i += LANES) {
        Floats sum = folds ? splat(0) : load_some(query + i, size - i, 0);
        for (int row = 0; folds && row < size; row++)
            sum += query[row] * load_some(cell->inverse + row * size + i, size - i, 0);
        store(x + i, sum * (call->scale * (float)M_LOG2E));
    }
    memcpy(stretches_query(work, false, head) + part * size, x, size * sizeof *x);
    format_enter_query(x, size, cell->format);
    memcpy(stretches_query(work, true, head) + part * size, x, size * sizeof *x);
}

static void restore_values(float *out, const float *x, const PackedCell *cell, int size) {
    Floats products[HEAD_SIZE_MAX];
    for (int row = 0; row < round_up(size, LANES); row++) {
        products[row] = splat(0);
        for (int i = 0; row < size && i < size; i += LANES)
            products[row] += load_some(cell->inverse + row * size + i, size - i, 0) * load(x + i);
    }
    sum_each(out, products, size);
    for (int row = 0; row < size; row++)
        out[row] += cell->centre[row];
}

static void leave_values(const PackedAttention *call, const Stretches *work, int head, int part) {
    const PackedLayer *layer = &call->layer;
    const PackedCell *cell = &layer->cells[packed_value_cell(layer, head / (call->heads / layer->key_cells), part)];
    int size = layer->shape.size;
    float spared[HEAD_SIZE_MAX] = {0}, coded[HEAD_SIZE_MAX] = {0}, restored[HEAD_SIZE_MAX];
    stretches_merge(spared, coded, work, layer, head, part, 0, 1);
    format_leave(coded, size, cell->format);
    for (int i = 0; i < size; i++)
        spared[i] += coded[i];
    if (cell->inverse)
        restore_values(restored, spared, cell, size);
    row_from_floats(matrix_at(call->out, 0, (head * packed_value_parts(layer) + part) * size), call->out.type,
                    cell->inverse ? restored : spared, size);
}

void OF_PATH(packed_attention)(Device *device, const PackedAttention *call) {
    const PackedLayer *layer = &call->layer;
    Stretches work = stretches_of(layer, call->heads, STRETCH_SLOTS);
    // As much as a full cache needs, so that no later token allocates.
    void *memory = cpu_scratch(device, stretches_bytes(&work, layer->shape.capacity / STRETCH_SLOTS + STRIP_COUNT));
    if (!memory)
        return;
    stretches_place(&work, memory);
    int key_parts = packed_key_parts(layer), value_parts = packed_value_parts(layer);
#pragma omp parallel
    {
#pragma omp for
        for (int item = 0; item < call->heads * key_parts; item++)
            enter_query(call, &work, item / key_parts, item % key_parts);
#pragma omp for collapse(3) schedule(dynamic)
        for (int index = 0; index < work.count; index++)
            for (int kv_head = 0; kv_head < layer->key_cells; kv_head++)
                for (int first = 0; first < call->heads / layer->key_cells; first += TASK_HEADS)
                    run_task(call, &work, index, kv_head, first);
#pragma omp for nowait
        for (int item = 0; item < call->heads * value_parts; item++)
            leave_values(call, &work, item / value_parts, item % value_parts);
    }
}
