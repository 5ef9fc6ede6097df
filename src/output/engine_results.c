#include "output/engine_results.h"

#include "output/head_maps.h"

// The short table shows each engine at this size, that of q4_0.
static const double BRIEF_BITS = 4.5;

enum { BLAMED_CELLS = 5 };

typedef struct {
    const Sweep *sweep;
    const Frontier *frontier;
    const json_t *arms;
    int64_t length;
    double safe_kl;
} Listing;

static double bits_of(const Listing *listing, const Offer *offer) {
    return 8.0 * (double)offer->bytes / (double)cache_values(listing->sweep->config, listing->length);
}

// Where it was measured at two lengths, the served one gives the mean, and all give the bound.
static void add_measurements(json_t *row, const json_t *arms, const char *setting) {
    double bound = NAN;
    size_t i;
    json_t *arm;
    json_array_foreach(arms, i, arm) {
        if (!g_str_equal(json_member_text(arm, "setting", ""), setting) || !json_object_get(arm, "mean_kl"))
            continue;
        static const char *const figures[] = {"mean_kl", "kl_high", "recall_kl", "recall_kl_high"};
        for (size_t figure = 0; figure < G_N_ELEMENTS(figures); figure++)
            bound = fmax(bound, json_member_number(arm, figures[figure]));
        json_object_update_new(row,
                               json_pack("{sb sO sO* sO so}", "measured", true, "kl", json_object_get(arm, "mean_kl"),
                                         "recall_kl", json_object_get(arm, "recall_kl"), "length",
                                         json_object_get(arm, "length"), "kl_high", json_figure(bound)));
    }
}

static json_t *describe_offer(const Listing *listing, const Offer *offer) {
    const Setting *setting = &offer->setting;
    const EngineType *type = setting->sides[SIDE_KEYS].type;
    g_autofree char *name = setting_name(setting), *flags = setting_flags(setting);
    json_t *row =
        json_pack("{ss ss sf sI so so so sb so ss* ss*}", "setting", name, "flags", flags, "bits",
                  bits_of(listing, offer), "bytes", (json_int_t)offer->bytes, "predicted_kl", json_figure(offer->kl),
                  "kl", json_figure(offer->kl), "kl_high", json_figure(PREDICTION_MARGIN * offer->kl), "measured",
                  false, "length", json_deep_copy(json_object_get(json_array_get(listing->arms, 0), "length")), "build",
                  setting_needs_build(setting) ? setting->engine->build_flag : NULL, "note", type->note);
    add_measurements(row, listing->arms, name);
    json_object_set_new(row, "safe", json_boolean(json_member_number(row, "kl_high") <= listing->safe_kl));
    if (type->unscaled)
        json_object_set_new(row, "needs_scales", json_true());
    if (type->unscaled || (type->offer == OFFER_USUAL && setting->engine->scaled_families))
        json_object_set_new(row, "is_fp8", json_true());
    return row;
}

// Rows are in the order of their bytes, and a setting has one.
static json_t *row_for(json_t *rows, const Listing *listing, const Offer *offer) {
    g_autoptr(json_t) fresh = describe_offer(listing, offer);
    size_t place = 0, i;
    json_t *row;
    json_array_foreach(rows, i, row) {
        if (json_equal(json_object_get(row, "setting"), json_object_get(fresh, "setting")))
            return row;
        place += json_integer_value(json_object_get(row, "bytes")) <= offer->bytes;
    }
    json_array_insert(rows, place, fresh);
    return json_array_get(rows, place);
}

static json_t *mark_row(json_t *rows, const Listing *listing, const Offer *offer, const char *key) {
    json_t *row = offer ? row_for(rows, listing, offer) : NULL;
    json_object_set_new(row, key, json_true());
    json_object_set_new(row, "brief", json_true());
    return row;
}

// The best of each half bit: bands, skipped layers and wide heads give hundreds.
static void add_frontier(json_t *rows, const Listing *listing, const GArray *offers) {
    for (guint i = 0; i < offers->len; i++) {
        const Offer *offer = &g_array_index(offers, Offer, i);
        if (i == 0 || i + 1 == offers->len || ceil(2 * bits_of(listing, offer)) < ceil(2 * bits_of(listing, offer + 1)))
            row_for(rows, listing, offer);
    }
}

static const Offer *smallest_safe(const Listing *listing, const GArray *offers) {
    for (guint i = 0; i < offers->len; i++)
        if (PREDICTION_MARGIN * g_array_index(offers, Offer, i).kl <= listing->safe_kl)
            return &g_array_index(offers, Offer, i);
    return NULL;
}

static json_t *blame(const Listing *listing, const Offer *offer) {
    const ModelConfig *config = listing->sweep->config;
    g_autoptr(Arm) arm = offer_arm(offer, listing->sweep);
    g_autofree double *kl = g_new0(double, cell_count(config));
    for (int cell = 0; cell < cell_count(config); cell++)
        kl[cell] = sweep_predict_cell(listing->sweep, arm, cell);
    json_t *cells = json_array();
    for (int place = 0; place < BLAMED_CELLS; place++) {
        int worst = 0;
        for (int cell = 1; cell < cell_count(config); cell++)
            worst = kl[cell] > kl[worst] ? cell : worst;
        if (!(kl[worst] > 0))
            break;
        Cell cell = cell_at(config, worst);
        json_array_append_new(cells, json_pack("{si si ss so}", "layer", cell.layer, "head", cell.head, "side",
                                               side_letter(cell.side), "share", json_figure(kl[worst] / offer->kl)));
        kl[worst] = 0;
    }
    return cells;
}

static bool has_safe_saving(const json_t *rows) {
    size_t i;
    json_t *row;
    json_array_foreach(rows, i, row) {
        if (json_is_true(json_object_get(row, "safe")) && json_member_number(row, "bits") < 16)
            return true;
    }
    return false;
}

static json_t *describe_engine(const Listing *listing, const Offer *chosen) {
    const Frontier *frontier = listing->frontier;
    json_t *rows = json_array();
    add_frontier(rows, listing, frontier->stock);
    add_frontier(rows, listing, frontier->any);
    const Offer *recommended = chosen ? chosen : smallest_safe(listing, frontier->stock);
    json_t *best = mark_row(rows, listing, recommended, "recommended");
    if (best && frontier->engine->has_wide_heads) {
        g_autoptr(Arm) arm = offer_arm(recommended, listing->sweep);
        json_object_set_new(best, "bit_allocation", plan_bit_allocation(arm));
    }
    mark_row(rows, listing, smallest_safe(listing, frontier->stock), "brief");
    mark_row(rows, listing, smallest_safe(listing, frontier->any), "brief");
    if (frontier->stock->len)
        mark_row(rows, listing,
                 budget_pick(listing->sweep,
                             (Budget){.kind = BUDGET_BITS, .limit = BRIEF_BITS, .length = listing->length},
                             frontier->stock),
                 "brief");
    json_t *usual = mark_row(rows, listing, frontier->usual.setting.engine ? &frontier->usual : NULL, "usual");
    return json_pack("{ss sb ss* so* so}", "engine", frontier->engine->name, "any_safe", has_safe_saving(rows),
                     "obstacle", usual ? NULL : frontier->obstacle, "blamed_cells",
                     json_is_false(json_object_get(usual, "safe")) ? blame(listing, &frontier->usual) : NULL,
                     "settings", rows);
}

static const Offer *find_offer(const Frontier *frontier, const char *setting) {
    const GArray *lists[] = {frontier->stock, frontier->any};
    for (size_t list = 0; list < G_N_ELEMENTS(lists); list++)
        for (guint i = 0; i < lists[list]->len; i++) {
            g_autofree char *name = setting_name(&g_array_index(lists[list], Offer, i).setting);
            if (g_str_equal(name, setting))
                return &g_array_index(lists[list], Offer, i);
        }
    return NULL;
}

// What the engine's limits cost: the sweep's own best plan in no more bytes. NULL if there is none.
static json_t *describe_free_plan(const Sweep *sweep, const Arm *plan, int64_t length) {
    Budget budget = {.kind = BUDGET_BITS, .limit = arm_bits(plan, length), .length = length, .batch = 1};
    g_autoptr(Arm) free_plan = budget_allocate(sweep, budget);
    double bits = arm_bits(free_plan, length);
    return bits <= budget.limit ? json_pack("{sf sf}", "bits", bits, "predicted_kl", sweep_predict(sweep, free_plan))
                                : NULL;
}

void results_add_engines(Results *results, const Sweep *sweep, Budget budget, const Arm *plan, double safe_kl) {
    json_t *engines = json_array();
    for (const ServingEngine *engine = serving_engines; engine->name; engine++) {
        g_auto(Frontier) frontier = frontier_of(engine, sweep, budget.length);
        Listing listing = {sweep, &frontier, json_object_get(results->summary, "arms"), budget.length, safe_kl};
        json_array_append_new(
            engines, describe_engine(&listing, engine == budget.engine ? find_offer(&frontier, plan->setting) : NULL));
    }
    json_object_update_new(results->summary,
                           json_pack("{ss ss* sf so}", "model_type", sweep->config->family->model_type, "engine",
                                     budget.engine ? budget.engine->name : NULL, "safe_kl", safe_kl, "engines",
                                     engines));
    if (budget.engine)
        json_object_set_new(results->summary, "free_plan", describe_free_plan(sweep, plan, budget.length));
}

// For each layer with a cache: its number, and each side's scales.
static json_t *describe_scales(const Sweep *sweep, Scaling scaling) {
    const ModelConfig *config = sweep->config;
    json_t *layers = json_array(), *layer = NULL;
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        if (number % layer_cell_count(config) == 0)
            json_array_append_new(layers, layer = json_pack("{si s[] s[]}", "layer", cell.layer, side_letter(SIDE_KEYS),
                                                            side_letter(SIDE_VALUES)));
        if (cell.head == 0 || scaling == SCALING_BY_HEAD)
            json_array_append_new(json_object_get(layer, side_letter(cell.side)),
                                  json_real(sweep->fp8.scales[scaling][number]));
    }
    return layers;
}

static double predict_cast(const Sweep *sweep, FormatKind kind) {
    Format format = {.kind = kind, .bits = 8};
    g_autoptr(Arm) arm = arm_uniform("", sweep->config, format, format);
    return sweep_predict(sweep, arm);
}

void results_add_fp8_scales(Results *results, const Sweep *sweep) {
    static const char *const keys[SCALING_COUNT] = {"none", "layer", "head"};
    static const FormatKind priced[] = {[SCALING_NONE] = FORMAT_E4M3, [SCALING_BY_LAYER] = FORMAT_SCALED_E4M3};
    if (config_has_latent(sweep->config))
        return;
    json_t *all = json_object();
    for (Scaling scaling = 0; scaling < SCALING_COUNT; scaling++) {
        Fp8Losses losses = sweep->fp8.losses[scaling];
        json_object_set_new(
            all, keys[scaling],
            json_pack("{so so so* so*}", "clipped", json_figure(losses.clipped), "flushed", json_figure(losses.flushed),
                      "predicted_kl",
                      scaling < G_N_ELEMENTS(priced) ? json_figure(predict_cast(sweep, priced[scaling])) : NULL,
                      "layers", scaling == SCALING_NONE ? NULL : describe_scales(sweep, scaling)));
    }
    json_object_set_new(results->summary, "fp8_scales", all);
}

json_t *summary_engine(const json_t *summary, const char *name) {
    size_t i;
    json_t *engine;
    json_array_foreach(json_object_get(summary, "engines"), i, engine) {
        if (g_str_equal(json_member_text(engine, "engine", ""), name))
            return engine;
    }
    return NULL;
}

json_t *summary_marked(const json_t *engine, const char *mark) {
    size_t i;
    json_t *row;
    json_array_foreach(json_object_get(engine, "settings"), i, row) {
        if (json_is_true(json_object_get(row, mark)))
            return row;
    }
    return NULL;
}
