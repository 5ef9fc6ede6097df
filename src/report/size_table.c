#include "report/size_table.h"

#include "report/arm_table.h"
#include "report/table.h"

static long long bytes_of(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

void page_packing(Page *page, const json_t *summary) {
    const json_t *packing = json_object_get(summary, "packing");
    page_heading(page, "Packing");
    page_gap(page);
    page_say(page, "%s packs %lld bytes of normal f32 values into %lld of codes and %lld of scales, %g bits a value.",
             json_member_text(packing, "format", ""), bytes_of(packing, "original_bytes"),
             bytes_of(packing, "packed_bytes"), bytes_of(packing, "scale_bytes"), json_member_number(packing, "bits"));
    page_say(page, "The largest error is %.5f of a scale, against a bound of 0.5; the mean squared error is %.3g.",
             json_member_number(packing, "max_error_in_scales"), json_member_number(packing, "mse"));
}

static void add_model(Page *page, const json_t *config) {
    int cached = json_member_count(config, "cached_layers"), sliding = json_member_count(config, "sliding_layers");
    int head_size = json_member_count(config, "head_dim");
    g_autofree char *cells =
        json_object_get(config, "latent_size")
            ? g_strdup_printf("a rotary key of %d and a latent of %d", head_size,
                              json_member_count(config, "latent_size"))
            : g_strdup_printf("%d KV heads of size %d", json_member_count(config, "kv_heads"), head_size);
    page_gap(page);
    page_say(page, "%d layers cache %s: %lld bytes a token in 16 bits.", cached, cells,
             bytes_of(config, "fp16_bytes_per_token"));
    if (sliding)
        page_say(page, "%d of them hold only the last %d tokens.", sliding,
                 json_member_count(config, "sliding_window"));
    if (bytes_of(config, "state_bytes"))
        page_say(page, "%d linear-attention layers hold %lld bytes of state for a sequence of any length.",
                 json_member_count(config, "layers") - cached, bytes_of(config, "state_bytes"));
}

void page_measured_sizes(Page *page, const json_t *summary) {
    const json_t *shapes = json_object_get(summary, "cache");
    json_t *shape, *arm;
    size_t row, column;
    page_heading(page, "The model's cache");
    add_model(page, json_object_get(summary, "config"));
    page_introduce(page, "Bytes of keys and values, measured from buffers for batch x tokens.");
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "arm");
    json_array_foreach(shapes, column, shape)
        table_column(table, COLUMN_NUMBER, 12, "%d x %d", json_member_count(shape, "batch"),
                     json_member_count(shape, "tokens"));
    json_array_foreach(json_object_get(summary, "arms"), row, arm) {
        const char *name = json_member_text(arm, "arm", "");
        table_row(table, false);
        table_cell(table, "%s", name);
        json_array_foreach(shapes, column, shape)
            table_cell(table, "%lld", bytes_of(json_object_get(shape, "arm_bytes"), name));
    }
    page_table(page, table);
}

void page_projected_sizes(Page *page, const json_t *summary) {
    static const char *const sizes[][2] = {
        {"bytes", "a sequence"}, {"fixed_bytes", "tables"}, {"total_bytes", "total"}};
    const json_t *projection = json_object_get(summary, "projection_only");
    int tokens = json_member_count(projection, "tokens");
    page_introduce(page, "Projected for %d x %d tokens. The total has all sequences and the tables%s.",
                   json_member_count(projection, "batch"), tokens,
                   bytes_of(projection, "state_bytes") ? ", and the states" : "");
    Table *table = table_new();
    table_column(table, COLUMN_NAME, 0, "arm");
    table_column(table, COLUMN_NUMBER, 6, "bits");
    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
        table_column(table, COLUMN_NUMBER, 12, "%s", sizes[i][1]);
    table_column(table, COLUMN_NUMBER, 16, "in bytes");
    json_t *arm;
    size_t row;
    json_array_foreach(json_object_get(summary, "arms"), row, arm) {
        table_row(table, false);
        table_cell(table, "%s", json_member_text(arm, "arm", ""));
        table_number(table, json_member_number(arm, "bits"), 2);
        for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
            table_size(table, arm, sizes[i][0]);
        table_cell(table, "%lld", bytes_of(arm, "total_bytes"));
    }
    page_table(page, table);
    int longest = json_member_count(json_object_get(summary, "config"), "max_positions");
    if (tokens > longest)
        page_warn(page, "The model was trained for only %d positions.", longest);
    page_unavailable(page, summary);
}
