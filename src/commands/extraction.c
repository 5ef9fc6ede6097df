#include "commands/extraction.h"

#include "base/file.h"
#include "base/log.h"
#include "cluster/cluster.h"
#include "output/npz_folder.h"
#include "output/parcel.h"
#include "output/thumbnail.h"

static char *size_text(double bytes) {
    return g_format_size_full((guint64)fmin(bytes, 0x1p63), G_FORMAT_SIZE_IEC_UNITS);
}

double extraction_announce(const GArray *stacks, bool with_npz) {
    // Deflate shrinks runs of zeros several hundred times; the rest is for headers, indexes and the small files.
    const double ZEROS_SHARE = 0.01, SMALL_BYTES = 1 << 20;
    double dense_bytes = 0, file_bytes = SMALL_BYTES;
    guint matrices = 0, routers = 0;
    for (guint i = 0; i < stacks->len; i++) {
        const LayerStack *stack = &g_array_index(stacks, LayerStack, i);
        double read_bytes = 2 * layer_stack_read_values(stack), dense = layer_stack_dense_bytes(stack);
        double logits = (double)stack->router_layers->len * (double)stack->queries * stack->experts;
        file_bytes += (1 + ZEROS_SHARE) * read_bytes + 4 * (logits + (double)thumbnails_pixels(stack));
        if (with_npz && !stack->left_out_of_npz)
            file_bytes += read_bytes + ZEROS_SHARE * dense + 2 * logits;
        dense_bytes += dense;
        matrices += stack->attention_layers->len * stack->heads->len;
        routers += stack->router_layers->len;
    }
    g_autofree char *dense = size_text(dense_bytes), *files = size_text(file_bytes);
    log_say("%u attention matrices (%s in fp16)%s take at most %s of disk.", matrices, dense,
            routers ? " and the router logits" : "", files);
    return file_bytes;
}

// The most of any block.
typedef struct {
    size_t value_bytes, figure_bytes;
} Buffers;

static Buffers buffers_of(const GArray *stacks) {
    Buffers most = {0};
    for (guint i = 0; i < stacks->len; i++) {
        const LayerStack *stack = &g_array_index(stacks, LayerStack, i);
        for (guint layer = 0; layer < stack->attention_layers->len; layer++) {
            g_autoptr(GArray) blocks = layer_stack_cut(stack, chosen_layer(stack->attention_layers, layer).window);
            for (guint j = 0; j < blocks->len; j++) {
                RowBlock block = g_array_index(blocks, RowBlock, j);
                most.value_bytes = MAX(most.value_bytes, block.rows * block.keys * sizeof(uint16_t));
                most.figure_bytes = MAX(most.figure_bytes, block.rows * FIGURE_COUNT * sizeof(float));
            }
        }
    }
    return most;
}

size_t extraction_device_bytes(const GArray *stacks) {
    Buffers buffers = buffers_of(stacks);
    return buffers.value_bytes + buffers.figure_bytes;
}

// What the stacks have gathered, as a bookmark's first notes. The files' state follows.
static GArray *list_tallies(const GArray *stacks) {
    GArray *parts = g_array_new(FALSE, FALSE, sizeof(Part));
    for (guint i = 0; i < stacks->len; i++) {
        const LayerStack *stack = &g_array_index(stacks, LayerStack, i);
        size_t figures = (size_t)stack->attention_layers->len * stack->heads->len * FIGURE_COUNT;
        const Part own[] = {{stack->figures, figures * sizeof(double)},
                            {stack->choices, sizeof(double) * stack->router_layers->len * stack->experts},
                            {stack->thumbnails, thumbnails_pixels(stack) * sizeof(int16_t)}};
        g_array_append_vals(parts, own, G_N_ELEMENTS(own));
    }
    return parts;
}

static bool resume(Extraction *extraction, GBytes *notes) {
    g_autoptr(GArray) tallies = list_tallies(extraction->stacks);
    const Part *first = (const Part *)tallies->data, *end = first + tallies->len;
    size_t offset = 0;
    for (const Part *part = first; part < end; part++)
        offset += part->bytes;
    if (g_bytes_get_size(notes) < offset)
        return false;
    g_autoptr(GBytes) files = g_bytes_new_from_bytes(notes, offset, g_bytes_get_size(notes) - offset);
    if (cluster_leads())
        extraction->files = matrix_files_resume(&extraction->run->folder, extraction->stacks, files);
    if (cluster_leads() && !extraction->files)
        return false;
    const char *content = g_bytes_get_data(notes, NULL);
    for (const Part *part = first; part < end; content += part++->bytes)
        if (part->bytes)
            memcpy((void *)part->data, content, part->bytes);
    return true;
}

static bool open_files(Extraction *extraction, GError **error) {
    const Run *run = extraction->run;
    g_clear_pointer(&extraction->files, matrix_files_close);
    journal_drop(extraction->mark.key);
    folder_discard(&run->folder);
    double room = file_system_room(run->folder.path);
    g_autofree char *needed = size_text(extraction->file_bytes), *found = size_text(room);
    if (room < extraction->file_bytes)
        return fail_input(error,
                          "the matrices can take %s, but the disk of %s has %s free; choose another --out, or narrow "
                          "--layers, --heads or --length",
                          needed, run->folder.path, found);
    extraction->files = matrix_files_open(&run->folder, extraction->stacks, run->options->npz);
    return matrix_files_check(extraction->files, error);
}

static void clear_tallies(GArray *stacks) {
    for (guint i = 0; i < stacks->len; i++) {
        LayerStack *stack = &g_array_index(stacks, LayerStack, i);
        g_free(stack->figures);
        g_free(stack->choices);
        g_free(stack->thumbnails);
        stack->figures = g_new0(double, stack->attention_layers->len * stack->heads->len * FIGURE_COUNT);
        stack->choices = g_new0(double, stack->router_layers->len * stack->experts);
        stack->thumbnails = g_new0(int16_t, thumbnails_pixels(stack));
    }
}

bool extraction_open(int *layers_done, Extraction *extraction, Matrix residual, Matrix encoded, GError **error) {
    extraction->mark = (Bookmark){
        journal_root("extract"), extraction->arena.device, {residual, encoded}, extraction->run->model->config.layers};
    extraction->started = clock_seconds();
    clear_tallies(extraction->stacks);
    g_autoptr(GBytes) notes = NULL;
    *layers_done = (int)bookmark_load(extraction->mark, &notes).step;
    if (!cluster_any(!*layers_done || !resume(extraction, notes))) {
        log_say("extract: %d layers from the journal", *layers_done);
        return true;
    }
    *layers_done = 0;
    clear_tallies(extraction->stacks);
    return cluster_agree(!cluster_leads() || open_files(extraction, error), error);
}

static bool save(const Extraction *extraction, int layers_done, GError **error) {
    g_autoptr(GBytes) files = matrix_files_save(extraction->files, error);
    if (!files)
        return false;
    g_autoptr(GArray) notes = list_tallies(extraction->stacks);
    g_array_append_vals(notes, &(Part){g_bytes_get_data(files, NULL), g_bytes_get_size(files)}, 1);
    return bookmark_save(extraction->mark, (Place){.step = layers_done}, (const Part *)notes->data, notes->len, error);
}

bool extraction_end_layer(Extraction *extraction, int layers_done, bool is_last, GError **error) {
    if (!cluster_any(is_last ? journal_is_worth(extraction->started) : journal_is_due()))
        return true;
    return cluster_agree((!cluster_leads() || save(extraction, layers_done, error)) && journal_carry_on(error), error);
}

bool extraction_start(Extraction *extraction, Run *run, GArray *stacks, double file_bytes, GError **error) {
    Device *device = run->binding.device;
    *extraction = (Extraction){
        .run = run, .stacks = stacks, .file_bytes = file_bytes, .arena = arena_new(device), .not_finite = -1};
    Arena *arena = &extraction->arena;
    Buffers buffers = buffers_of(stacks);
    extraction->values = arena_allocate(arena, MAX(buffers.value_bytes, 1));
    extraction->figures = arena_allocate(arena, MAX(buffers.figure_bytes, 1));
    extraction->host_values = device->is_gpu ? arena_on_host(arena, buffers.value_bytes) : extraction->values;
    extraction->host_figures = arena_on_host(arena, buffers.figure_bytes);
    return cluster_agree(arena_check(arena, "a block of attention", error), error);
}

void extraction_clear(Extraction *extraction) {
    // What is left open is of a failed run. Removed first, it leaves room for closing.
    if (extraction->files)
        folder_discard(&extraction->run->folder);
    g_clear_pointer(&extraction->files, matrix_files_close);
    arena_clear(&extraction->arena);
}

static AttentionMatrix call_for(const Extraction *extraction, Address address, LayerAttention layer) {
    const LayerStack *stack = address.stack;
    RowBlock block = address.block;
    int head = g_array_index(stack->heads, int, address.head), size = layer.head_size;
    int kv_head = head / (int)(layer.queries.cols / layer.keys.cols);
    int64_t rows_after = stack->queries - (block.first_row + block.rows);
    return (AttentionMatrix){
        .out = matrix_dense(extraction->values, TYPE_F16, block.rows, block.keys),
        .figures = extraction->figures,
        .queries = matrix_cols(matrix_rows(layer.queries, block.first_row, block.rows), head * size, size),
        .keys = matrix_cols(matrix_rows(layer.keys, block.first_key, block.keys), kv_head * size, size),
        .start = block.first_row - block.first_key,
        .causal = stack->causal,
        .window = chosen_layer(stack->attention_layers, address.layer).window,
        .scale = layer.scale,
        .bias = layer.bias.data ? matrix_at(layer.bias, head, rows_after + block.first_key) : NULL};
}

// A parcel, with its thumbnail and the sums of its rows' figures as the last pieces; or NULL.
static GPtrArray *make_parcel(const Extraction *extraction, Address address, LayerAttention layer, GError **error) {
    Device *device = extraction->arena.device;
    AttentionMatrix call = call_for(extraction, address, layer);
    device->ops.attention_matrix(device, &call);
    if (device->is_gpu)
        device->ops.download(device, extraction->host_values, call.out.data, matrix_bytes(call.out));
    device->ops.download(device, extraction->host_figures, call.figures, call.out.rows * FIGURE_COUNT * sizeof(float));
    if (!device_finish(device, error))
        return NULL;
    double sums[FIGURE_COUNT] = {0};
    for (int64_t i = 0; i < call.out.rows * FIGURE_COUNT; i++)
        sums[i % FIGURE_COUNT] += extraction->host_figures[i];
    if (address.block.first_key > 0)
        sums[FIGURE_FIRST_KEY] = 0;
    call.out.data = extraction->host_values;
    GPtrArray *parcel = parcel_of_attention(address.stack, call.window, address.block, call.out,
                                            extraction->run->options->npz && !address.stack->left_out_of_npz);
    g_ptr_array_add(parcel, thumbnail_of_block(address.stack, address.block, call.out));
    g_ptr_array_add(parcel, g_byte_array_append(g_byte_array_new(), (const uint8_t *)sums, sizeof sums));
    return parcel;
}

static void deliver(const Extraction *extraction, Address address, GPtrArray *parcel) {
    const LayerStack *stack = address.stack;
    g_autoptr(GByteArray) sums = g_ptr_array_steal_index(parcel, parcel->len - 1);
    double *figures = stack->figures + (address.layer * stack->heads->len + address.head) * FIGURE_COUNT;
    for (HeadFigure figure = 0; figure < FIGURE_COUNT; figure++)
        figures[figure] += ((const double *)sums->data)[figure];
    g_autoptr(GByteArray) thumbnail = g_ptr_array_steal_index(parcel, parcel->len - 1);
    thumbnail_merge(stack, address.layer, address.head, thumbnail);
    matrix_files_put_attention(extraction->files, address, parcel);
}

static bool fail_not_finite(Extraction *extraction, const LayerStack *stack, int layer, const char *what,
                            GError **error) {
    extraction->not_finite = layer;
    return fail_run(error, "the %s of %s%slayer %d are not finite in %s", what, stack->name ? stack->name : "",
                    stack->name ? " " : "", layer, type_name(extraction->run->precision));
}

bool extraction_add_attention(Extraction *extraction, LayerStack *stack, int layer, LayerAttention attention,
                              GError **error) {
    int index = chosen_layer_index(stack->attention_layers, layer), heads = (int)stack->heads->len;
    if (index < 0)
        return true;
    g_autoptr(GArray) blocks = layer_stack_cut(stack, chosen_layer(stack->attention_layers, index).window);
    // A rank that has failed goes on with empty parcels, so that none waits in vain.
    bool sound = true;
    for (int head = 0; head < heads; head++)
        for (guint i = 0; i < blocks->len; i++) {
            Address address = {stack, index, head, g_array_index(blocks, RowBlock, i)};
            int maker = (int)(extraction->dealt++ % cluster_size());
            GPtrArray *parcel = NULL;
            if (maker == cluster_rank() && sound)
                sound = (parcel = make_parcel(extraction, address, attention, error));
            parcel = cluster_hand_in(parcel, maker);
            if (parcel)
                deliver(extraction, address, parcel);
        }
    if (!cluster_agree(sound, error) ||
        !cluster_agree(!cluster_leads() || matrix_files_check(extraction->files, error), error))
        return false;
    double *figures = stack->figures + index * heads * FIGURE_COUNT;
    cluster_share(figures, heads * FIGURE_COUNT * sizeof *figures);
    for (int i = 0; i < heads * FIGURE_COUNT; i++)
        if (!isfinite(figures[i]))
            return fail_not_finite(extraction, stack, layer, "attention probabilities", error);
    return true;
}

// Gives whether they are finite.
static bool write_logits(const Extraction *extraction, const LayerStack *stack, int index, Matrix logits) {
    Device *device = extraction->arena.device;
    g_autofree float *values = g_new0(float, logits.rows *logits.stride);
    device->ops.download(device, values, logits.data,
                         ((logits.rows - 1) * logits.stride + logits.cols) * sizeof *values);
    bool finite = true;
    for (int64_t i = 0; i < logits.rows * logits.cols; i++)
        finite &= isfinite(values[i] = values[i / logits.cols * logits.stride + i % logits.cols]) != 0;
    matrix_files_put_router(extraction->files, stack, index, matrix_dense(values, TYPE_F32, logits.rows, logits.cols));
    return finite;
}

static void count_choices(double *counts, Device *device, const int32_t *choices, int64_t count) {
    g_autofree int32_t *experts = g_new0(int32_t, count);
    device->ops.download(device, experts, choices, count * sizeof *experts);
    for (int64_t i = 0; i < count; i++)
        counts[experts[i]]++;
}

bool extraction_add_router(Extraction *extraction, LayerStack *stack, int layer, Routing routing, GError **error) {
    int index = chosen_layer_index(stack->router_layers, layer);
    if (index < 0)
        return true;
    double *counts = stack->choices + index * stack->experts;
    bool finite = true;
    if (cluster_leads()) {
        count_choices(counts, extraction->arena.device, routing.choices, stack->queries * stack->chosen_experts);
        finite = write_logits(extraction, stack, index, routing.logits);
    }
    cluster_share(counts, stack->experts * sizeof *counts);
    cluster_share(&finite, sizeof finite);
    return cluster_agree(device_finish(extraction->arena.device, error), error) &&
           (finite || fail_not_finite(extraction, stack, layer, "router logits", error));
}

static bool finish_files(Extraction *extraction, Results *results, GError **error) {
    const Run *run = extraction->run;
    g_autofree char *model = run_model_title(run);
    NpzFacts facts = {.model = model,
                      .weights = run->options->weights,
                      .precision = type_name(run->precision),
                      .length = run->options->length,
                      .tokens = run->inputs.sets[SET_SCORED].tokens,
                      .text = run->inputs.text ? run->inputs.text : "",
                      .stacks = extraction->stacks};
    if (!matrix_files_finish(extraction->files, results, error) ||
        (run->options->npz && !npz_folder_add_small_files(&run->folder, results, facts, error)))
        return false;
    g_clear_pointer(&extraction->files, matrix_files_close);
    return true;
}

bool extraction_finish(Extraction *extraction, Results *results, GError **error) {
    const GArray *tokens = extraction->run->inputs.sets[SET_SCORED].tokens;
    memcpy(results_add_numbers(results, "tokens", ELEMENT_I32, "token id", DIMENSIONS({"token", tokens->len})),
           tokens->data, tokens->len * sizeof(int32_t));
    json_object_set_new(results->summary, "length", json_integer(tokens->len));
    for (guint i = 0; i < extraction->stacks->len; i++) {
        const LayerStack *stack = &g_array_index(extraction->stacks, LayerStack, i);
        cluster_share(stack->thumbnails, thumbnails_pixels(stack) * sizeof(int16_t));
        results_add_layer_stack(results, stack);
    }
    results->is_streamed = true;
    return cluster_agree(!cluster_leads() || finish_files(extraction, results, error), error);
}
