#include "cache/shortlist.h"

#include "cache/setting.h"

int shortlist_find(const Shortlist *list, Format format) {
    int place = list->count - 1;
    while (place >= 0 && !format_equal(list->formats[place], format))
        place--;
    return place;
}

static void add(Shortlist *list, Format format, int role) {
    if (format.kind == FORMAT_EXACT)
        return;
    if (shortlist_find(list, format) < 0) {
        if (list->count == SHORTLIST_MAX)
            g_error("the engines offer more than SHORTLIST_MAX formats");
        list->formats[list->count++] = format;
    }
    list->serves[shortlist_find(list, format)][role] = true;
}

Shortlist shortlist_of(const ModelConfig *config) {
    Shortlist list = {0};
    for (const ServingEngine *engine = serving_engines; engine->name; engine++)
        for (const EngineType *type = engine->types; type->name; type++) {
            g_autoptr(Arm) arm = engine_offered_arm(engine, type, config, NULL);
            for (int cell = 0; arm && cell < cell_count(config); cell++)
                add(&list, arm->formats[cell], cell_at(config, cell).side);
            if (arm)
                add(&list, arm->query_format, ROLE_QUERIES);
        }
    return list;
}
