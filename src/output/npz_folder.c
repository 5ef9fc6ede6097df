#include "output/npz_folder.h"

#include "output/layer_stack.h"
#include "output/npz.h"

static bool write_tokens(const ResultFolder *folder, NpzFacts facts, GError **error) {
    g_autofree char *path = folder_partial_path(folder, TOKENS_NPZ);
    g_autoptr(Npz) npz = npz_create(path);
    int64_t count = facts.tokens->len;
    g_autofree int64_t *ids = g_new(int64_t, count);
    for (int64_t i = 0; i < count; i++)
        ids[i] = g_array_index(facts.tokens, int32_t, i);
    npz_start_array(npz, "input_ids", "<i8", &count, 1);
    npz_add_values(npz, ids, count * sizeof *ids);

    glong length;
    g_autofree gunichar *text = g_utf8_to_ucs4_fast(facts.text, -1, &length);
    length = MAX(length, 1); // numpy stores an empty text as one NUL
    g_autofree char *type = g_strdup_printf("<U%ld", length);
    npz_start_array(npz, "input_text", type, NULL, 0);
    npz_add_values(npz, text, length * sizeof *text);
    npz_finish(npz);
    return npz_check(npz, error);
}

// Of the stacks that the npz files hold.
typedef struct {
    guint attention_layers, heads, router_layers;
    double bytes;
    GString *counts, *attention_shapes, *router_shapes;
} Totals;

static void totals_clear(Totals *totals) {
    g_string_free(totals->counts, TRUE);
    g_string_free(totals->attention_shapes, TRUE);
    g_string_free(totals->router_shapes, TRUE);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Totals, totals_clear)

static GString *start_shape(GString *shapes, const LayerStack *stack) {
    if (stack->name)
        g_string_append_printf(shapes, "%s%s: ", shapes->len ? ", " : "", stack->name);
    return shapes;
}

static void totals_add(Totals *totals, const LayerStack *stack) {
    guint layers = stack->attention_layers->len, heads = stack->heads->len;
    totals->attention_layers += layers;
    totals->heads += layers * heads;
    totals->router_layers += stack->router_layers->len;
    totals->bytes += layer_stack_dense_bytes(stack);
    if (stack->name)
        g_string_append_printf(totals->counts, "num_%s_heads_per_layer: %u\nnum_%s_layers: %u\n", stack->name, heads,
                               stack->name, layers);
    else
        g_string_append_printf(totals->counts, "num_heads_per_layer: %u\n", heads);
    g_string_append_printf(start_shape(totals->attention_shapes, stack), "(%u, %d, %d)", heads, (int)stack->queries,
                           (int)stack->keys);
    if (stack->router_layers->len)
        g_string_append_printf(start_shape(totals->router_shapes, stack), "torch.Size([%d, %d])", (int)stack->queries,
                               stack->experts);
}

static GString *metadata_text(NpzFacts facts, double stored_bytes) {
    g_auto(Totals) totals = {
        .counts = g_string_new(NULL), .attention_shapes = g_string_new(NULL), .router_shapes = g_string_new(NULL)};
    for (guint i = 0; i < facts.stacks->len; i++)
        if (!g_array_index(facts.stacks, LayerStack, i).left_out_of_npz)
            totals_add(&totals, &g_array_index(facts.stacks, LayerStack, i));
    g_autoptr(GDateTime) now = g_date_time_new_now_local();
    g_autofree char *name = g_path_get_basename(facts.model), *time = g_date_time_format(now, "%Y%m%d_%H%M%S"),
                    *routers = g_strdup_printf("%u", totals.router_layers);
    bool routes = totals.router_layers > 0;
    GString *text = g_string_new(NULL);
    g_string_append_printf(text, "model_name: %s\nmodel_id: %s\nmodel_architecture: %s\n", name, facts.model,
                           facts.stacks->len == 1 ? "decoder-only"
                           : routes               ? "encoder-decoder (Switch Transformer)"
                                                  : "encoder-decoder");
    g_string_append_printf(text, "sequence_length: %d\nactual_token_count: %u\n", facts.length, facts.tokens->len);
    g_string_append_printf(text, "num_attention_layers: %u\n%stotal_attention_heads: %u\n", totals.attention_layers,
                           totals.counts->str, totals.heads);
    g_string_append_printf(text, "num_routing_layers: %s\ntimestamp: %s\n", routes ? routers : "N/A", time);
    g_string_append_printf(text, "attention_shape_per_layer: %s\nrouting_shape_per_layer: %s\n",
                           totals.attention_shapes->str, routes ? totals.router_shapes->str : "N/A");
    g_string_append_printf(text, "has_routing_matrices: %s\n", routes ? "Yes" : "No");
    g_string_append(text, "attention_storage_format: multi-head\nattention_dtype: float16\n"
                          "compression_method: deflate\n");
    g_string_append_printf(text, "uncompressed_attention_size_mb: %.2f\ncompressed_attention_size_mb: %.2f\n",
                           totals.bytes / 0x1p20, stored_bytes / 0x1p20);
    g_string_append_printf(text, "compression_ratio: %.2fx\nspace_saved_percent: %.1f%%\n", totals.bytes / stored_bytes,
                           totals.bytes > 0 ? 100 * (1 - stored_bytes / totals.bytes) : 0);
    g_string_append_printf(text, "weights: %s\nprecision: %s\n", facts.weights, facts.precision);
    return text;
}

bool npz_folder_add_small_files(const ResultFolder *folder, Results *results, NpzFacts facts, GError **error) {
    double stored_bytes = json_member_number(json_object_get(results->summary, "matrix_bytes"), ATTENTION_NPZ);
    results_add_file(results, NPZ_METADATA, g_string_free_to_bytes(metadata_text(facts, stored_bytes)));
    return write_tokens(folder, facts, error);
}
