#include "output/layer_stack.h"

#include "kernels/math/numbers.h"
#include "output/thumbnail.h"

// Enough to share among threads, and little enough to stay near the caches.
enum { BLOCK_VALUES = 1 << 22, BLOCK_ROWS_MAX = 8 * CHUNK_SIDE };

static const struct {
    const char *name, *units;
} figure_names[FIGURE_COUNT] = {[FIGURE_ENTROPY] = {"entropy", "nats"},
                                [FIGURE_DISTANCE] = {"mean_distance", "tokens"},
                                [FIGURE_FIRST_KEY] = {"first_token_mass", "probability"}};

LayerStack layer_stack_new(const char *name, int64_t queries, int64_t keys, bool causal) {
    return (LayerStack){.name = name,
                        .queries = queries,
                        .keys = keys,
                        .causal = causal,
                        .heads = g_array_new(FALSE, FALSE, sizeof(int)),
                        .attention_layers = g_array_new(FALSE, FALSE, sizeof(ChosenLayer)),
                        .router_layers = g_array_new(FALSE, FALSE, sizeof(ChosenLayer))};
}

void layer_stack_clear(void *stack) {
    LayerStack *cleared = stack;
    g_array_unref(cleared->heads);
    g_array_unref(cleared->attention_layers);
    g_array_unref(cleared->router_layers);
    g_free(cleared->figures);
    g_free(cleared->choices);
    g_free(cleared->thumbnails);
}

void layer_stack_choose_heads(LayerStack *stack, const bool *chosen, int count) {
    for (int head = 0; head < count; head++)
        if (chosen[head])
            g_array_append_val(stack->heads, head);
}

int chosen_layer_index(const GArray *layers, int number) {
    int index = (int)layers->len - 1;
    while (index >= 0 && chosen_layer(layers, index).number != number)
        index--;
    return index;
}

char *layer_stack_path(const LayerStack *stack, const char *rest) {
    return g_build_path("/", stack->name ? stack->name : "", rest, NULL);
}

static AttentionMatrix mask_of(const LayerStack *stack, int window) {
    return (AttentionMatrix){.keys.rows = stack->keys, .causal = stack->causal, .window = window};
}

RowBlock layer_stack_block(const LayerStack *stack, int window, int64_t first_row, int64_t rows) {
    AttentionMatrix mask = mask_of(stack, window);
    int64_t end_row = MIN(first_row + rows, stack->queries);
    int64_t first_key = matrix_first_key(&mask, first_row) / CHUNK_SIDE * CHUNK_SIDE;
    return (RowBlock){first_row, end_row - first_row, first_key, matrix_key_end(&mask, end_row - 1) - first_key};
}

static int64_t band_values(const LayerStack *stack, int window, int64_t first_row) {
    RowBlock band = layer_stack_block(stack, window, first_row, CHUNK_SIDE);
    return band.rows * band.keys;
}

GArray *layer_stack_cut(const LayerStack *stack, int window) {
    int64_t total = 0;
    for (int64_t row = 0; row < stack->queries; row += CHUNK_SIDE)
        total += band_values(stack, window, row);
    int64_t share = total / (total / BLOCK_VALUES + 1) + 1;
    GArray *blocks = g_array_new(FALSE, FALSE, sizeof(RowBlock));
    for (int64_t first = 0, end = 0, done = 0; first < stack->queries; first = end) {
        int64_t goal = (done / share + 1) * share;
        for (; end < MIN(stack->queries, first + BLOCK_ROWS_MAX) && done < goal; end += CHUNK_SIDE)
            done += band_values(stack, window, end);
        RowBlock block = layer_stack_block(stack, window, first, end - first);
        g_array_append_val(blocks, block);
    }
    return blocks;
}

double layer_stack_read_values(const LayerStack *stack) {
    int64_t values = 0;
    for (guint layer = 0; layer < stack->attention_layers->len; layer++) {
        AttentionMatrix mask = mask_of(stack, chosen_layer(stack->attention_layers, layer).window);
        for (int64_t row = 0; row < stack->queries; row++)
            values += matrix_key_end(&mask, row) - matrix_first_key(&mask, row);
    }
    return (double)values * stack->heads->len;
}

static void *add_numbers(Results *results, const LayerStack *stack, const char *group, const char *name,
                         Element element, const char *units, const Dimension *dimensions) {
    g_autofree char *rest = g_strconcat(group, "/", name, NULL), *path = layer_stack_path(stack, rest);
    return results_add_numbers(results, path, element, units, dimensions);
}

// Gives an object for each layer.
static json_t *add_layers(Results *results, const LayerStack *stack, const char *group, const GArray *layers) {
    int32_t *numbers =
        add_numbers(results, stack, group, "layers", ELEMENT_I32, "index", DIMENSIONS({"layer", layers->len}));
    json_t *entries = json_array();
    for (guint i = 0; i < layers->len; i++)
        json_array_append_new(entries, json_pack("{si}", "layer", numbers[i] = chosen_layer(layers, i).number));
    return entries;
}

// Copies [layer][column], `step` apart and over the queries, to a dataset and to each layer's object.
static void add_means(json_t *entries, double *stored, const char *name, const double *sums, int step, int columns,
                      int64_t queries) {
    size_t layer;
    json_t *entry;
    json_array_foreach(entries, layer, entry) {
        json_t *means = json_array();
        for (int column = 0; column < columns; column++, sums += step)
            json_array_append_new(means, json_figure(*stored++ = *sums / (double)queries));
        json_object_set_new(entry, name, means);
    }
}

static void add_attention(json_t *described, Results *results, const LayerStack *stack) {
    int layers = (int)stack->attention_layers->len, heads = (int)stack->heads->len;
    json_t *entries = add_layers(results, stack, "attention", stack->attention_layers), *listed = json_array();
    int32_t *numbers =
        add_numbers(results, stack, "attention", "heads", ELEMENT_I32, "index", DIMENSIONS({"head", heads}));
    for (int head = 0; head < heads; head++)
        json_array_append_new(listed, json_integer(numbers[head] = g_array_index(stack->heads, int, head)));
    for (HeadFigure figure = 0; figure < FIGURE_COUNT; figure++) {
        double *stored = add_numbers(results, stack, "attention", figure_names[figure].name, ELEMENT_F64,
                                     figure_names[figure].units, DIMENSIONS({"layer", layers}, {"head", heads}));
        add_means(entries, stored, figure_names[figure].name, stack->figures + figure, FIGURE_COUNT, heads,
                  stack->queries);
    }
    int side = thumbnail_side(stack);
    float *pixels = add_numbers(results, stack, "attention", "thumbnails", ELEMENT_F32, "highest probability",
                                DIMENSIONS({"layer", layers}, {"head", heads}, {"queries", side}, {"keys", side}));
    for (size_t i = 0; i < thumbnails_pixels(stack); i++)
        pixels[i] = f16_to_float((uint16_t)stack->thumbnails[i]);
    json_object_update_new(described, json_pack("{so so}", "heads", listed, "attention", entries));
}

static void add_routers(json_t *described, Results *results, const LayerStack *stack) {
    json_t *entries = add_layers(results, stack, "router", stack->router_layers);
    double *stored = add_numbers(results, stack, "router", "load", ELEMENT_F64, "share of tokens",
                                 DIMENSIONS({"layer", stack->router_layers->len}, {"expert", stack->experts}));
    add_means(entries, stored, "load", stack->choices, 1, stack->experts, stack->queries);
    json_object_set_new(described, "routers", entries);
}

void results_add_layer_stack(Results *results, const LayerStack *stack) {
    json_t *described = json_pack("{ss* sI sI}", "name", stack->name, "queries", (json_int_t)stack->queries, "keys",
                                  (json_int_t)stack->keys);
    if (stack->attention_layers->len)
        add_attention(described, results, stack);
    if (stack->router_layers->len)
        add_routers(described, results, stack);
    if (!json_object_get(results->summary, "stacks"))
        json_object_set_new(results->summary, "stacks", json_array());
    json_array_append_new(json_object_get(results->summary, "stacks"), described);
}
