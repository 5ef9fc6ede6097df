// Flash attention with the queries in the vector lanes, so that the softmax needs no sums across lanes. A panel holds
// TILE_COLS queries of the heads that share a KV head.
#include "kernels/cpu/tuned/blocks.h"
#include "kernels/cpu/tuned/path.h"

// A task takes this many panels through each block of keys while that is in the cache.
enum { TASK_PANELS = 4 };

// An offset is raised only when a score passes it by this much. That is rare, so scores become weights in registers.
static const float HEADROOM = 12;

// Packed blocks, [kv head][block].
typedef struct {
    uint32_t *keys, *values;
    Ages ages;
} Source;

typedef struct {
    TileRow queries[HEAD_SIZE_MAX / PER_WORD];
    TileRow mixed[HEAD_SIZE_MAX];
    TileRow offset;         // that is taken from the scores, in base 2; at most HEADROOM under the largest so far
    TileRow sum, mixed_sum; // of the weights so far, and of the same as they were rounded for mixing
    Ints positions[TILE_VECTORS];
    int64_t first_position, last_position;
} Panel;

typedef struct {
    const Attention *call;
    int group;               // query heads to a KV head
    int64_t blocks, queries; // of one KV head
    int source_count;
    Source sources[2];
} Work;

static int64_t block_offset(const Work *work, int kv_head, int64_t block) {
    return (kv_head * work->blocks + block) * BLOCK_WORDS * work->call->head_size;
}

static void pack_block(const Work *work, Source source, Matrix keys, Matrix values, int kv_head, int64_t block) {
    int64_t offset = block_offset(work, kv_head, block);
    block_pack_rows(source.keys + offset, (Vectors){keys, work->call->head_size, 1, kv_head}, block);
    block_pack_columns(source.values + offset, (Vectors){values, work->call->head_size, 1, kv_head}, block);
}

static void panel_start(Panel *panel, const Work *work, int kv_head, int64_t first_query) {
    const Attention *call = work->call;
    panel_load(panel->queries, (Vectors){call->queries, call->head_size, work->group, kv_head * work->group},
               first_query);
    for (int col = 0; col < TILE_COLS; col++)
        panel->positions[col / LANES][col % LANES] = panel->last_position =
            call->start + MIN(first_query + col, work->queries - 1) / work->group;
    panel->first_position = panel->positions[0][0];
    memset(panel->mixed, 0, call->head_size * sizeof(TileRow));
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        panel->offset[vector] = splat(-1e30f);
        panel->sum[vector] = panel->mixed_sum[vector] = splat(0);
    }
}

static void panel_finish(const Panel *panel, const Work *work, int kv_head, int64_t first_query) {
    const Attention *call = work->call;
    Vectors out = {call->out, call->head_size, work->group, kv_head * work->group};
    TileRow factors;
    for (int vector = 0; vector < TILE_VECTORS; vector++)
        factors[vector] = 1 / panel->mixed_sum[vector];
    panel_store(out, first_query, panel->mixed, factors);
    for (int col = 0; call->log_sum_exp && col < MIN(TILE_COLS, work->queries - first_query); col++) {
        int64_t query = first_query + col;
        call->log_sum_exp[query / work->group * (call->out.cols / call->head_size) + out.first_head +
                          query % work->group] =
            panel->offset[col / LANES][col % LANES] * (float)M_LN2 + logf(panel->sum[col / LANES][col % LANES]);
    }
}

// Only in the lanes that need it, so that no query's result depends on its neighbours.
static void raise_offsets(Panel *panel, const Floats *highest, int head_size) {
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        Floats old = panel->offset[vector];
        panel->offset[vector] = choose(highest[vector] > old + HEADROOM, highest[vector], old);
        Floats factor = power_of_two(old - panel->offset[vector]);
        panel->sum[vector] *= factor;
        panel->mixed_sum[vector] *= factor;
        for (int i = 0; i < head_size; i++)
            panel->mixed[i][vector] *= factor;
    }
}

// Gives whether any offset must be raised first.
INLINE bool find_highest(Floats *highest, TileRow *scores, const Panel *panel, float scale) {
    Ints is_over = {0};
    UNROLLED
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        Floats max = scores[0][vector];
        UNROLLED
        for (int row = 1; row < TILE_ROWS; row++)
            max = maximum(max, scores[row][vector]);
        highest[vector] = max * scale;
        is_over |= highest[vector] > panel->offset[vector] + HEADROOM;
    }
    return lanes_any(is_over);
}

// Turns a tile of scores into words of weights. Only a log_sum_exp needs the sum of those before rounding.
INLINE void weigh_scores(TileRow *words, TileRow *scores, Panel *panel, float scale, bool sums_exactly) {
    UNROLLED
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        Floats offset = panel->offset[vector], sum = splat(0), mixed_sum = splat(0);
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row += PER_WORD) {
            Floats weights[PER_WORD];
            UNROLLED
            for (int i = 0; i < PER_WORD; i++) {
                Floats exponent = scores[row + i][vector] * scale - offset;
                sum += weights[i] = sums_exactly ? power_of_two(exponent) : word_power_of_two(exponent);
            }
            Floats word = words[row / PER_WORD][vector] = to_words(weights);
            mixed_sum = multiply_add(mixed_sum, word, to_words((const Floats[]){splat(1), splat(1)}));
        }
        if (sums_exactly)
            panel->sum[vector] += sum;
        panel->mixed_sum[vector] += mixed_sum;
    }
}

static void panel_attend(Panel *panel, const Work *work, Source source, int kv_head, int64_t block) {
    int64_t base = block * BLOCK_VECTORS, offset = block_offset(work, kv_head, block);
    int64_t begin = MAX(panel->first_position - source.ages.highest - base, 0);
    int64_t end = MIN(panel->last_position - source.ages.lowest + 1 - base, BLOCK_VECTORS);
    if (begin >= end)
        return;
    int head_size = work->call->head_size, unmixed = (int)(begin - begin % TILE_ROWS), top = unmixed;
    float scale = work->call->scale * (float)M_LOG2E;
    TileRow weights[BLOCK_WORDS];
    for (; top < end; top += TILE_ROWS) {
        TileRow scores[TILE_ROWS], highest;
        tile_dots(scores, source.keys + offset, top, panel->queries, head_size);
        int32_t first_key = (int32_t)base + top;
        if (panel->first_position - (first_key + TILE_ROWS - 1) < source.ages.lowest ||
            panel->last_position - first_key > source.ages.highest)
            FOR_TILE(row, vector)
                scores[row][vector] = choose(ages_contain(source.ages, panel->positions[vector] - (first_key + row)),
                                             scores[row][vector], splat(-INFINITY));
        if (G_UNLIKELY(find_highest(highest, scores, panel, scale))) {
            block_mix(panel->mixed, source.values + offset, unmixed, top - unmixed, weights, head_size);
            raise_offsets(panel, highest, head_size);
            unmixed = top;
        }
        if (work->call->log_sum_exp)
            weigh_scores(weights + (top - unmixed) / PER_WORD, scores, panel, scale, true);
        else
            weigh_scores(weights + (top - unmixed) / PER_WORD, scores, panel, scale, false);
    }
    block_mix(panel->mixed, source.values + offset, unmixed, top - unmixed, weights, head_size);
}

static void run_task(const Work *work, int kv_head, int64_t first_query) {
    Panel panels[TASK_PANELS];
    int count = (int)MIN(TASK_PANELS, divide_up(work->queries - first_query, TILE_COLS));
    for (int i = 0; i < count; i++)
        panel_start(&panels[i], work, kv_head, first_query + i * TILE_COLS);
    for (const Source *source = work->sources; source < work->sources + work->source_count; source++)
        for (int64_t block = 0; block < work->blocks; block++)
            for (int i = 0; i < count; i++)
                panel_attend(&panels[i], work, *source, kv_head, block);
    for (int i = 0; i < count; i++)
        panel_finish(&panels[i], work, kv_head, first_query + i * TILE_COLS);
}

void OF_PATH(attention)(Device *device, const Attention *call) {
#ifdef PAIRS
    if (call->queries.type != TYPE_BF16) {
        attention_avx512(device, call);
        return;
    }
#endif
    int kv_heads = (int)call->keys.cols / call->head_size;
    Work work = {.call = call,
                 .group = (int)(call->queries.cols / call->keys.cols),
                 .blocks = divide_up(call->keys.rows, BLOCK_VECTORS),
                 .source_count = call->recent ? 2 : 1};
    work.queries = call->queries.rows * work.group;
    int64_t words = block_offset(&work, kv_heads, 0);
    uint32_t *packed = cpu_scratch(device, 2 * work.source_count * words * sizeof *packed);
    if (!packed)
        return;
    for (int recent = 0; recent < work.source_count; recent++, packed += 2 * words)
        work.sources[recent] = (Source){packed, packed + words, ages_read(call, recent)};
    int64_t tasks = divide_up(work.queries, TASK_PANELS * TILE_COLS);
#pragma omp parallel if (work.queries * call->keys.rows > PARALLEL_VALUES / 8)
    {
#pragma omp for collapse(2)
        for (int64_t block = 0; block < work.blocks; block++)
            for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
                pack_block(&work, work.sources[0], call->keys, call->values, kv_head, block);
                if (call->recent)
                    pack_block(&work, work.sources[1], call->recent_keys, call->recent_values, kv_head, block);
            }
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int64_t task = tasks - 1; task >= 0; task--) // late queries read the most keys
                run_task(&work, kv_head, task * TASK_PANELS * TILE_COLS);
    }
}
