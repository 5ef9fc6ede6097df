// The gated delta rule's forward pass. A task takes value heads of one key head through all chunks.
#include <omp.h>

#include "kernels/cpu/tuned/path.h"

#ifndef PAIRS
#include "kernels/cpu/tuned/delta_chunk.h"

typedef struct {
    Stream values;
    Row state[DELTA_SIZE_MAX];
} ValueHead;

// One thread's.
typedef struct {
    KeyHead shared;
    Squares squares;
    Row writes[CHUNK_ROWS], reads[CHUNK_ROWS], spare[CHUNK_ROWS];
    ValueHead heads[];
} Work;

typedef struct {
    int heads, tasks, threads; // value heads of a task
    size_t thread_bytes;
} Sharing;

// With threads to spare, each value head mixes its queries and keys for itself, to the same bits.
static Sharing share_out(const DeltaRule *rule) {
    int threads = omp_get_max_threads(), heads = threads > rule->key_heads ? 1 : rule->value_heads / rule->key_heads;
    int tasks = rule->value_heads / heads;
    return (Sharing){heads, tasks, MIN(threads, tasks), sizeof(Work) + heads * sizeof(ValueHead)};
}

static void gate(Row *reads, Chunk chunk, int head) {
    const Delta *call = chunk.call;
    int size = call->rule->value_size, gates = delta_cols(call->rule, head).gates;
    for (int row = 0; row < chunk.rows; row++) {
        float *read = reads[row], factor = norm_factor(read, call->rule);
        for (int i = 0; i < size; i += LANES)
            store(read + i, load(read + i) * factor * load_some(call->rule->norm_weight + i, size - i, 0) *
                                activated(ACTIVATION_SILU, load_some(chunk_input(chunk, row, gates + i), size - i, 0)));
        row_from_floats(matrix_at(call->out, chunk.first + row, head * size), call->out.type, read, size);
    }
}

static void run_task(Work *work, const Delta *call, int first_head, int heads) {
    const DeltaRule *rule = call->rule;
    int size = rule->value_size;
    float *kept = call->state + (int64_t)first_head * rule->key_size * size;
    key_head_start(&work->shared, rule, first_head);
    for (int i = 0; i < heads; i++) {
        ValueHead *head = &work->heads[i];
        stream_start(&head->values, rule, delta_cols(rule, first_head + i).values, size, 0);
        for (int row = 0; row < rule->key_size; row++)
            for (int col = 0; col < size; col += LANES)
                store(&head->state[row][col],
                      call->start ? load_some(kept + (i * rule->key_size + row) * size + col, size - col, 0)
                                  : splat(0));
    }
    for (int64_t number = 0; number * CHUNK_ROWS < call->in.rows; number++) {
        Chunk chunk = chunk_of(call, number);
        prefetch_rows(call->in, chunk, work->shared.keys.col, rule->key_size);
        prefetch_rows(call->in, chunk, work->shared.queries.col, rule->key_size);
        mix_keys(&work->shared, chunk);
        mix_queries(&work->shared, chunk);
        for (int i = 0; i < heads; i++) {
            ValueHead *head = &work->heads[i];
            prefetch_rows(call->in, chunk, head->values.col, size);
            fill_squares(&work->squares, &work->shared, chunk, first_head + i);
            find_writes(work->writes, work->spare, head->state, &head->values, &work->shared, &work->squares, chunk);
            prefetch_rows(call->in, chunk, delta_cols(rule, first_head + i).gates, size);
            find_reads(work->reads, head->state, work->writes, &work->shared, &work->squares, chunk);
            advance(head->state, work->spare, work->writes, &work->shared, &work->squares, chunk);
            gate(work->reads, chunk, first_head + i);
        }
    }
    for (int i = 0; i < heads; i++)
        for (int row = 0; row < rule->key_size; row++, kept += size)
            memcpy(kept, work->heads[i].state[row], size * sizeof *kept);
}

// Oldest row first, because a short call keeps some of the old tail.
static void keep_tail(const Delta *call) {
    const DeltaRule *rule = call->rule;
    float *tail = call->state + delta_tail_offset(rule);
    int channels = delta_channels(rule), kept = rule->taps - 1;
    for (int row = 0; row < kept; row++) {
        const float *from = delta_input_row(call->in, rule, call->start ? tail : NULL, call->in.rows - kept + row);
        if (from)
            memmove(tail + row * channels, from, channels * sizeof *tail);
        else
            memset(tail + row * channels, 0, channels * sizeof *tail);
    }
}

static void delta([[maybe_unused]] Device *device, const Delta *call) {
    Sharing sharing = share_out(call->rule);
#pragma omp parallel for schedule(dynamic) num_threads(sharing.threads)
    for (int task = 0; task < sharing.tasks; task++)
        run_task((Work *)((char *)call->work + omp_get_thread_num() * sharing.thread_bytes), call, task * sharing.heads,
                 sharing.heads);
    keep_tail(call);
}

static size_t work_bytes([[maybe_unused]] Device *device, const DeltaRule *rule, int64_t rows, bool backward) {
    Sharing sharing = share_out(rule);
    return backward ? OF_PATH(delta_backward_bytes)(rule, rows) : sharing.threads * sharing.thread_bytes;
}

void OF_PATH(install_delta)(Ops *ops) {
    ops->delta_work_bytes = work_bytes;
    ops->delta = delta;
    ops->delta_backward = OF_PATH(delta_backward);
}
#endif
