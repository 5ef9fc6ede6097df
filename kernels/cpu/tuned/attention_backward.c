// Attention's gradients with the keys in the vector lanes. A run of keys meets every query that reads it: first those
// far enough away, after which its sums are the far gradients, then the recent ones. Runs are dealt into stripes, each
// with its own sums for the queries; the number of stripes follows from the shapes, never from the threads.
#include "kernels/cpu/tuned/blocks.h"
#include "kernels/cpu/tuned/path.h"

enum { RUN_KEYS = 96, RUN_PANELS = RUN_KEYS / TILE_COLS, RUN_WORDS = RUN_KEYS / PER_WORD, LEAST_TASKS = 12 };

// Of BLOCK_VECTORS queries. `mean` is each one's dot product of its output with that output's gradient.
typedef struct {
    float log_sum[BLOCK_VECTORS], mean[BLOCK_VECTORS]; // the first in base 2
    int32_t positions[BLOCK_VECTORS];
} QueryFacts;

typedef struct {
    const Attention *call;
    const AttentionGradients *gradients;
    int size, padded_size, group, stripes;
    int64_t blocks; // of queries, for one KV head
    QueryFacts *facts;
    uint32_t *query_rows, *query_columns, *given_rows, *given_columns; // each [kv head][block]
    float *query_sums;                                                 // [kv head][stripe][query][padded size]
} Work;

typedef struct {
    int64_t first;
    TileRow keys[RUN_PANELS][HEAD_SIZE_MAX / PER_WORD], values[RUN_PANELS][HEAD_SIZE_MAX / PER_WORD];
    TileRow key_sums[RUN_PANELS][HEAD_SIZE_MAX], value_sums[RUN_PANELS][HEAD_SIZE_MAX];
    Floats keys_across[RUN_WORDS * HEAD_SIZE_MAX / LANES]; // [word of keys][padded size]
} Run;

static Vectors query_vectors(const Work *work, Matrix matrix, int kv_head) {
    return (Vectors){matrix, work->size, work->group, kv_head * work->group};
}

static Vectors key_vectors(const Work *work, Matrix matrix, int kv_head) {
    return (Vectors){matrix, work->size, 1, kv_head};
}

static float *query_sums(const Work *work, int kv_head, int stripe, int64_t query) {
    return work->query_sums +
           ((kv_head * work->stripes + stripe) * work->blocks * BLOCK_VECTORS + query) * work->padded_size;
}

static void pack_block(const Work *work, int kv_head, int64_t block) {
    const Attention *call = work->call;
    int64_t index = kv_head * work->blocks + block, offset = index * BLOCK_WORDS * work->size;
    Vectors queries = query_vectors(work, call->queries, kv_head),
            given = query_vectors(work, work->gradients->out, kv_head);
    block_pack_rows(work->query_rows + offset, queries, block);
    block_pack_columns(work->query_columns + offset, queries, block);
    block_pack_rows(work->given_rows + offset, given, block);
    block_pack_columns(work->given_columns + offset, given, block);
    QueryFacts *facts = &work->facts[index];
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        int64_t query = block * BLOCK_VECTORS + i, row = MIN(query / work->group, call->queries.rows - 1);
        float out[HEAD_SIZE_MAX], gradient[HEAD_SIZE_MAX];
        row_to_floats(out, vectors_at(query_vectors(work, call->out, kv_head), query), call->out.type, work->size);
        row_to_floats(gradient, vectors_at(given, query), call->out.type, work->size);
        facts->mean[i] = (float)floats_dot(out, gradient, work->size);
        facts->log_sum[i] =
            (float)M_LOG2E *
            call->log_sum_exp[row * (call->out.cols / work->size) + queries.first_head + query % work->group];
        facts->positions[i] = query < vectors_count(queries) ? (int32_t)row : -1; // padding reads no key
    }
}

static void run_start(Run *run, const Work *work, int kv_head, int64_t first) {
    Vectors keys = key_vectors(work, work->call->keys, kv_head);
    run->first = first;
    for (int panel = 0; panel < RUN_PANELS; panel++) {
        panel_load(run->keys[panel], keys, first + panel * TILE_COLS);
        panel_load(run->values[panel], key_vectors(work, work->call->values, kv_head), first + panel * TILE_COLS);
        memset(run->key_sums[panel], 0, work->size * sizeof(TileRow));
        memset(run->value_sums[panel], 0, work->size * sizeof(TileRow));
    }
    uint32_t words[HEAD_SIZE_MAX] = {0};
    for (int word = 0; word < RUN_WORDS; word++) {
        vectors_load_across(words, keys, first + word * PER_WORD);
        for (int vector = 0; vector < work->padded_size / LANES; vector++)
            run->keys_across[word * (work->padded_size / LANES) + vector] = load(words + vector * LANES);
    }
}

static void run_store(const Run *run, const Work *work, int kv_head, Matrix keys, Matrix values) {
    TileRow scales, ones;
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        scales[vector] = splat(work->call->scale);
        ones[vector] = splat(1);
    }
    for (int panel = 0; panel < RUN_PANELS; panel++) {
        int64_t first = run->first + panel * TILE_COLS;
        panel_store(key_vectors(work, keys, kv_head), first, run->key_sums[panel], scales);
        panel_store(key_vectors(work, values, kv_head), first, run->value_sums[panel], ones);
    }
}

// Some queries of one block against one panel of a run.
typedef struct {
    const QueryFacts *facts;
    Ages ages;
    int32_t first_key;
    float scale;
} Meeting;

INLINE void tile_to_words(TileRow *words, TileRow *values) {
    FOR_TILE(row, vector)
        if (row % PER_WORD == 0)
            words[row / PER_WORD][vector] =
                to_words((const Floats[]){values[row][vector], values[row + PER_WORD - 1][vector]});
}

// The weights of TILE_ROWS queries from `first` on, as floats and as words.
INLINE void weigh_scores(TileRow *weights, TileRow *words, TileRow *scores, Meeting meeting, int first) {
    const int32_t *positions = meeting.facts->positions + first;
    FOR_TILE(row, vector)
        scores[row][vector] =
            word_power_of_two(scores[row][vector] * meeting.scale - meeting.facts->log_sum[first + row]);
    if (positions[TILE_ROWS - 1] < 0 || positions[0] - (meeting.first_key + TILE_COLS - 1) < meeting.ages.lowest ||
        positions[TILE_ROWS - 1] - meeting.first_key > meeting.ages.highest)
        FOR_TILE(row, vector) {
            Ints ages = positions[row] - meeting.first_key - vector * LANES - (Ints)lane_numbers();
            scores[row][vector] = choose(ages_contain(meeting.ages, ages), scores[row][vector], splat(0));
        }
    FOR_TILE(row, vector)
        weights[row][vector] = scores[row][vector];
    tile_to_words(words, scores);
}

// From the weights' gradients to words of the scores'. Those also go to `by_query`, [query][RUN_WORDS].
INLINE void differentiate(TileRow *words, uint32_t *by_query, TileRow *slopes, TileRow *weights, const float *means) {
    FOR_TILE(row, vector) {
        slopes[row][vector] = weights[row][vector] * (slopes[row][vector] - means[row]);
        store_along_lanes(by_query + row * RUN_WORDS + vector * LANES / PER_WORD, slopes[row][vector]);
    }
    tile_to_words(words, slopes);
}

INLINE void add_query_tiles(float *sums, int padded_size, int vectors, const uint32_t *by_query, int count,
                            const Floats *keys) {
    for (int top = 0; top < count; top += TILE_ROWS) {
        TileRow tile[TILE_ROWS];
        FOR_TILE(row, vector)
            tile[row][vector] = vector < vectors ? load(sums + (top + row) * padded_size + vector * LANES) : splat(0);
        tile_multiply_strided(tile, vectors, by_query + top * RUN_WORDS, RUN_WORDS, 1, keys, padded_size, RUN_WORDS);
        FOR_TILE(row, vector)
            if (vector < vectors)
                store(sums + (top + row) * padded_size + vector * LANES, tile[row][vector]);
    }
}

static void add_query_sums(float *sums, int padded_size, const uint32_t *by_query, int count, const Run *run) {
    for (int left = 0, vectors; left < padded_size; left += vectors * LANES) {
        const Floats *keys = run->keys_across + left / LANES;
        // A tile of one vector has too few sums to keep the multipliers busy.
        vectors = padded_size - left == 4 * LANES ? 2 : MIN(TILE_VECTORS, (padded_size - left) / LANES);
        if (vectors == 1)
            add_query_tiles(sums + left, padded_size, 1, by_query, count, keys);
        else if (vectors == 2)
            add_query_tiles(sums + left, padded_size, 2, by_query, count, keys);
        else
            add_query_tiles(sums + left, padded_size, TILE_VECTORS, by_query, count, keys);
    }
}

// Queries `first` to `first + count - 1` of one block.
static void run_meet(Run *run, const Work *work, Ages ages, int kv_head, int stripe, int64_t block, int first,
                     int count) {
    int64_t index = kv_head * work->blocks + block, offset = index * BLOCK_WORDS * work->size;
    Meeting meeting = {&work->facts[index], ages, (int32_t)run->first, work->call->scale * (float)M_LOG2E};
    float *sums = query_sums(work, kv_head, stripe, block * BLOCK_VECTORS + first);
    uint32_t by_query[BLOCK_VECTORS * RUN_WORDS];
    for (int panel = 0; panel < RUN_PANELS; panel++, meeting.first_key += TILE_COLS) {
        TileRow weight_words[BLOCK_WORDS], gradient_words[BLOCK_WORDS];
        for (int top = 0; top < count; top += TILE_ROWS) {
            // The queries' sums have left the cache since the last run.
            for (int i = panel * 16; i < TILE_ROWS * work->padded_size; i += RUN_PANELS * 16)
                __builtin_prefetch(sums + top * work->padded_size + i, 1, 2);
            TileRow dots[TILE_ROWS], weights[TILE_ROWS];
            tile_dots(dots, work->query_rows + offset, first + top, run->keys[panel], work->size);
            weigh_scores(weights, weight_words + top / PER_WORD, dots, meeting, first + top);
            tile_dots(dots, work->given_rows + offset, first + top, run->values[panel], work->size);
            differentiate(gradient_words + top / PER_WORD, by_query + top * RUN_WORDS + panel * TILE_COLS / PER_WORD,
                          dots, weights, meeting.facts->mean + first + top);
        }
        block_mix(run->value_sums[panel], work->given_columns + offset, first, count, weight_words, work->size);
        block_mix(run->key_sums[panel], work->query_columns + offset, first, count, gradient_words, work->size);
    }
    add_query_sums(sums, work->padded_size, by_query, count, run);
}

static void run_sweep(Run *run, const Work *work, Ages ages, int kv_head, int stripe) {
    int64_t rows = work->call->queries.rows;
    int64_t begin = MIN(run->first + ages.lowest, rows) * work->group;
    int64_t end = MIN(run->first + RUN_KEYS + ages.highest, rows) * work->group;
    if (ages.lowest > ages.highest || begin >= end)
        return;
    for (begin -= begin % TILE_ROWS; begin < end;) {
        int first = (int)(begin % BLOCK_VECTORS),
            count = (int)MIN(round_up(end - begin, TILE_ROWS), BLOCK_VECTORS - first);
        run_meet(run, work, ages, kv_head, stripe, begin / BLOCK_VECTORS, first, count);
        begin += count;
    }
}

static void run_stripe(const Work *work, int kv_head, int stripe) {
    memset(query_sums(work, kv_head, stripe, 0), 0, work->blocks * BLOCK_VECTORS * work->padded_size * sizeof(float));
    Run run;
    for (int64_t first = stripe * RUN_KEYS; first < work->call->keys.rows; first += work->stripes * RUN_KEYS) {
        run_start(&run, work, kv_head, first);
        run_sweep(&run, work, ages_read(work->call, false), kv_head, stripe);
        run_store(&run, work, kv_head, work->gradients->far_keys, work->gradients->far_values);
        run_sweep(&run, work, ages_read(work->call, true), kv_head, stripe);
        run_store(&run, work, kv_head, work->gradients->keys, work->gradients->values);
    }
}

static void join_stripes(const Work *work, int kv_head, int64_t query) {
    float *sum = query_sums(work, kv_head, 0, query);
    for (int stripe = 1; stripe < work->stripes; stripe++) {
        const float *part = query_sums(work, kv_head, stripe, query);
        for (int i = 0; i < work->size; i++)
            sum[i] += part[i];
    }
    float *out = vectors_at(query_vectors(work, work->gradients->queries, kv_head), query);
    for (int i = 0; i < work->size; i++)
        out[i] = sum[i] * work->call->scale;
}

void OF_PATH(attention_backward)(Device *device, const Attention *call, const AttentionGradients *gradients) {
#ifdef PAIRS
    if (call->queries.type != TYPE_BF16) {
        attention_backward_avx512(device, call, gradients);
        return;
    }
#endif
    int kv_heads = (int)call->keys.cols / call->head_size;
    Work work = {.call = call,
                 .gradients = gradients,
                 .size = call->head_size,
                 .padded_size = (int)round_up(call->head_size, LANES),
                 .group = (int)(call->queries.cols / call->keys.cols),
                 .stripes = (int)MIN(divide_up(LEAST_TASKS, kv_heads), divide_up(call->keys.rows, RUN_KEYS))};
    int64_t queries = call->queries.rows * work.group;
    work.blocks = divide_up(queries, BLOCK_VECTORS);
    int64_t blocks = kv_heads * work.blocks, words = blocks * BLOCK_WORDS * work.size;
    int64_t sums = blocks * work.stripes * BLOCK_VECTORS * work.padded_size;
    work.facts = cpu_scratch(device, blocks * sizeof(QueryFacts) + (4 * words + sums) * sizeof(float));
    if (!work.facts)
        return;
    work.query_rows = (uint32_t *)(work.facts + blocks);
    work.query_columns = work.query_rows + words;
    work.given_rows = work.query_columns + words;
    work.given_columns = work.given_rows + words;
    work.query_sums = (float *)(work.given_columns + words);
#pragma omp parallel if (queries * call->keys.rows > PARALLEL_VALUES / 8)
    {
#pragma omp for collapse(2)
        for (int64_t block = 0; block < work.blocks; block++)
            for (int kv_head = 0; kv_head < kv_heads; kv_head++)
                pack_block(&work, kv_head, block);
#pragma omp for collapse(2) schedule(dynamic)
        for (int stripe = 0; stripe < work.stripes; stripe++)
            for (int kv_head = 0; kv_head < kv_heads; kv_head++)
                run_stripe(&work, kv_head, stripe);
#pragma omp for collapse(2) nowait
        for (int kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int64_t query = 0; query < queries; query++)
                join_stripes(&work, kv_head, query);
    }
}
