#include "output/matrix_files.h"

#include "kernels/math/numbers.h"
#include "output/npz.h"
#include "output/npz_folder.h"
#include "output/parcel.h"
#include "output/results_file.h"

struct MatrixFiles {
    const GArray *stacks;
    ResultsStream *stream;
    Npz *attention_npz, *router_npz; // either may be NULL
    // While the writer runs, it alone touches the files.
    GThread *writer;
    Address address;
    GPtrArray *parcel;
};

static const char WEIGHTS[] = "attention/weights", LOGITS[] = "router/logits";

// The stream's state, and that of each npz file that there is.
#define SAVED_FORMAT "(vmvmv)"

static Npz *open_npz(const ResultFolder *folder, const char *name, GVariant *saved) {
    g_autofree char *path = folder_partial_path(folder, name);
    return saved ? npz_resume(path, saved) : npz_create(path);
}

static void add_datasets(ResultsStream *stream, const LayerStack *stack) {
    g_autofree char *weights = layer_stack_path(stack, WEIGHTS), *logits = layer_stack_path(stack, LOGITS);
    if (stack->attention_layers->len)
        results_stream_add(stream, weights, TYPE_F16, "probability",
                           DIMENSIONS({"layer", stack->attention_layers->len}, {"head", stack->heads->len},
                                      {"query", stack->queries}, {"key", stack->keys}),
                           MIN(CHUNK_SIDE, stack->queries), MIN(CHUNK_SIDE, stack->keys));
    if (stack->router_layers->len)
        results_stream_add(
            stream, logits, TYPE_F32, "logit",
            DIMENSIONS({"layer", stack->router_layers->len}, {"token", stack->queries}, {"expert", stack->experts}),
            MIN(CHUNK_SIDE, stack->queries), stack->experts);
}

MatrixFiles *matrix_files_open(const ResultFolder *folder, const GArray *stacks, bool with_npz) {
    g_autofree char *path = folder_partial_path(folder, "results.h5");
    MatrixFiles *files = g_new(MatrixFiles, 1);
    *files = (MatrixFiles){.stacks = stacks,
                           .stream = results_stream_open(path, NULL),
                           .attention_npz = with_npz ? open_npz(folder, ATTENTION_NPZ, NULL) : NULL};
    for (guint i = 0; i < stacks->len; i++) {
        const LayerStack *stack = &g_array_index(stacks, LayerStack, i);
        add_datasets(files->stream, stack);
        if (with_npz && stack->router_layers->len && !files->router_npz)
            files->router_npz = open_npz(folder, ROUTER_NPZ, NULL);
    }
    return files;
}

MatrixFiles *matrix_files_resume(const ResultFolder *folder, const GArray *stacks, GBytes *saved) {
    g_autoptr(GVariant) all = g_variant_ref_sink(g_variant_new_from_bytes(G_VARIANT_TYPE(SAVED_FORMAT), saved, FALSE));
    g_autoptr(GVariant) stream = NULL, attention = NULL, router = NULL;
    g_variant_get(all, SAVED_FORMAT, &stream, &attention, &router);
    g_autofree char *path = folder_partial_path(folder, "results.h5");
    MatrixFiles *files = g_new(MatrixFiles, 1);
    *files = (MatrixFiles){.stacks = stacks,
                           .stream = results_stream_open(path, stream),
                           .attention_npz = attention ? open_npz(folder, ATTENTION_NPZ, attention) : NULL,
                           .router_npz = router ? open_npz(folder, ROUTER_NPZ, router) : NULL};
    if (!files->stream || (attention && !files->attention_npz) || (router && !files->router_npz))
        g_clear_pointer(&files, matrix_files_close);
    return files;
}

static void await_writer(MatrixFiles *files) {
    if (files->writer)
        g_thread_join(g_steal_pointer(&files->writer));
    g_clear_pointer(&files->parcel, g_ptr_array_unref);
}

void matrix_files_close(MatrixFiles *files) {
    if (!files)
        return;
    await_writer(files);
    if (files->stream)
        results_stream_close(files->stream);
    npz_free(files->attention_npz);
    npz_free(files->router_npz);
    g_free(files);
}

static void start_array(Npz *npz, const LayerStack *stack, ChosenLayer layer, const int64_t *shape, int dimensions) {
    g_autofree char *key =
        g_strdup_printf("%s%slayer_%d", stack->name ? stack->name : "", stack->name ? "_" : "", layer.place);
    npz_start_array(npz, key, "<f2", shape, dimensions);
}

static void *write_parcel(void *context) {
    MatrixFiles *files = context;
    Address to = files->address;
    const LayerStack *stack = to.stack;
    ChosenLayer layer = chosen_layer(stack->attention_layers, to.layer);
    g_autoptr(GArray) corners = parcel_corners(stack, layer.window, to.block);
    g_autofree char *path = layer_stack_path(stack, WEIGHTS);
    GByteArray **pieces = (GByteArray **)files->parcel->pdata;
    for (guint i = 0; i < corners->len; i++) {
        Corner corner = g_array_index(corners, Corner, i);
        results_stream_put(files->stream, path, (int64_t[DIMENSIONS_MAX]){to.layer, to.head, corner.row, corner.col},
                           pieces[i]);
    }
    results_stream_start_writeback(files->stream);
    if (files->parcel->len > corners->len && to.head == 0 && to.block.first_row == 0)
        start_array(files->attention_npz, stack, layer, (int64_t[]){stack->heads->len, stack->queries, stack->keys}, 3);
    for (guint i = corners->len; i < files->parcel->len; i++)
        npz_add_strip(files->attention_npz, (const Strip *)pieces[i]->data);
    return NULL;
}

void matrix_files_put_attention(MatrixFiles *files, Address address, GPtrArray *parcel) {
    await_writer(files);
    files->address = address;
    files->parcel = parcel;
    files->writer = g_thread_new("writer", write_parcel, files);
}

void matrix_files_put_router(MatrixFiles *files, const LayerStack *stack, int layer, Matrix logits) {
    await_writer(files);
    g_autofree char *path = layer_stack_path(stack, LOGITS);
    g_autofree uint16_t *halves = g_new(uint16_t, CHUNK_SIDE *logits.cols);
    if (files->router_npz)
        start_array(files->router_npz, stack, chosen_layer(stack->router_layers, layer),
                    (int64_t[]){logits.rows, logits.cols}, 2);
    for (int64_t row = 0; row < logits.rows; row += CHUNK_SIDE) {
        Matrix part = matrix_rows(logits, row, MIN(CHUNK_SIDE, logits.rows - row));
        g_autoptr(GByteArray) chunk = g_byte_array_new();
        deflate_chunk(chunk, part, MIN(CHUNK_SIDE, logits.rows), logits.cols);
        results_stream_put(files->stream, path, (int64_t[DIMENSIONS_MAX]){layer, row}, chunk);
        if (!files->router_npz)
            continue;
        for (int64_t i = 0; i < part.rows * part.cols; i++)
            halves[i] = f16_from_float(((const float *)part.data)[i]);
        npz_add_values(files->router_npz, halves, part.rows * part.cols * sizeof *halves);
    }
}

bool matrix_files_check(MatrixFiles *files, GError **error) {
    await_writer(files);
    return (!files->attention_npz || npz_check(files->attention_npz, error)) &&
           (!files->router_npz || npz_check(files->router_npz, error));
}

GBytes *matrix_files_save(MatrixFiles *files, GError **error) {
    await_writer(files);
    g_autoptr(GVariant) saved = g_variant_ref_sink(g_variant_new(
        SAVED_FORMAT, results_stream_save(files->stream), files->attention_npz ? npz_save(files->attention_npz) : NULL,
        files->router_npz ? npz_save(files->router_npz) : NULL));
    return matrix_files_check(files, error) ? g_variant_get_data_as_bytes(saved) : NULL;
}

bool matrix_files_finish(MatrixFiles *files, Results *results, GError **error) {
    await_writer(files);
    json_t *sizes = json_pack("{sI}", "results.h5", (json_int_t)results_stream_close(g_steal_pointer(&files->stream)));
    if (files->attention_npz)
        json_object_set_new(sizes, ATTENTION_NPZ, json_integer(npz_finish(files->attention_npz)));
    if (files->router_npz)
        json_object_set_new(sizes, ROUTER_NPZ, json_integer(npz_finish(files->router_npz)));
    json_object_set_new(results->summary, "matrix_bytes", sizes);
    return matrix_files_check(files, error);
}
