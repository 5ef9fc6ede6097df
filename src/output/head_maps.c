#include "output/head_maps.h"

GArray *entries_list(const ModelConfig *config) {
    GArray *entries = g_array_new(FALSE, FALSE, sizeof(Entry));
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        Entry entry = entry_of(config, cell);
        if (cell.side == entry.first)
            g_array_append_val(entries, entry);
    }
    return entries;
}

// The maps' readers take no other top-level key.
static void entry_map_set(json_t *map, Entry entry, json_t *value) {
    g_autofree char *layer_key = g_strdup_printf("%d", entry.layer);
    g_autofree char *key = entry.last == SIDE_KEYS      ? g_strdup("rotary_key")
                           : entry.first == SIDE_VALUES ? g_strdup_printf("latent_%d", entry.head)
                                                        : g_strdup_printf("%d", entry.head);
    if (!json_object_get(map, layer_key))
        json_object_set_new(map, layer_key, json_object());
    json_object_set_new(json_object_get(map, layer_key), key, value);
}

void results_add_sensitivity_map(Results *results, const Sweep *sweep) {
    json_t *map = json_object();
    g_autoptr(GArray) entries = entries_list(sweep->config);
    for (guint i = 0; i < entries->len; i++) {
        Entry entry = g_array_index(entries, Entry, i);
        entry_map_set(map, entry,
                      json_pack("{sf sf sf}", "2bit", sweep_entry_mse(sweep, entry, MSE_AT_2), "4bit",
                                sweep_entry_mse(sweep, entry, MSE_AT_4), "8bit",
                                sweep_entry_mse(sweep, entry, MSE_AT_8)));
    }
    results_add_json(results, "sensitivity_map.json", map);
}

json_t *plan_bit_allocation(const Arm *plan) {
    json_t *allocation = json_object();
    g_autoptr(GArray) entries = entries_list(plan->config);
    for (guint i = 0; i < entries->len; i++) {
        Entry entry = g_array_index(entries, Entry, i);
        int first = plan->formats[entry_cell(plan->config, entry, entry.first)].bits;
        int last = plan->formats[entry_cell(plan->config, entry, entry.last)].bits;
        entry_map_set(allocation, entry,
                      first == last ? json_integer(first) : json_pack("{si si}", "k", first, "v", last));
    }
    return allocation;
}
