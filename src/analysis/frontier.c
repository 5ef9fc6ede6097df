#include "analysis/frontier.h"

// Scales mean another checkpoint folder, so they are offered only where they take KL below this share of that without.
static const double SCALES_WORTH = 0.9;

typedef struct {
    int64_t bytes;
    double kl;
} Cost;

// One type everywhere.
typedef struct {
    Offer offer;
    Cost *cells;
    Cost *before[SIDE_COUNT]; // [layers + 1]: the sum over the side's earlier layers
} Uniform;

typedef struct {
    Frontier *frontier;
    const Sweep *sweep;
    int64_t length;
    Uniform *uniforms;
    int count;
} Search;

static Cost plus(Cost a, Cost b) {
    return (Cost){a.bytes + b.bytes, a.kl + b.kl};
}

static Cost minus(Cost a, Cost b) {
    return (Cost){a.bytes - b.bytes, a.kl - b.kl};
}

// Where an offer of this cost belongs, or -1 if one that is there is as good.
static int place_among(const GArray *offers, Cost cost) {
    const Offer *all = (const Offer *)offers->data;
    int low = 0, high = (int)offers->len;
    while (low < high) {
        int middle = (low + high) / 2;
        if (all[middle].bytes <= cost.bytes)
            low = middle + 1;
        else
            high = middle;
    }
    if (!isfinite(cost.kl) || (low > 0 && all[low - 1].kl <= cost.kl))
        return -1;
    return low > 0 && all[low - 1].bytes == cost.bytes ? low - 1 : low;
}

static void admit(GArray *offers, const Setting *setting, Cost cost) {
    int place = place_among(offers, cost), end = place;
    if (place < 0)
        return;
    while (end < (int)offers->len && g_array_index(offers, Offer, end).kl >= cost.kl)
        end++;
    if (end > place)
        g_array_remove_range(offers, place, end - place);
    g_array_insert_vals(offers, place, &(Offer){*setting, cost.bytes, cost.kl}, 1);
}

static void consider(const Search *search, const Setting *setting, Cost cost) {
    admit(search->frontier->any, setting, cost);
    if (!setting_needs_build(setting))
        admit(search->frontier->stock, setting, cost);
}

static Uniform uniform_of(const Search *search, const Arm *arm, const EngineType *type) {
    const ModelConfig *config = arm->config;
    Uniform uniform = {.offer.setting = setting_uniform(search->frontier->engine, type, config),
                       .cells = g_new(Cost, cell_count(config)),
                       .before = {g_new0(Cost, config->layers + 1), g_new0(Cost, config->layers + 1)}};
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        uniform.cells[number] = (Cost){cell_bytes(config, number, arm->formats[number], arm->spared, search->length),
                                       fmax(sweep_predict_cell(search->sweep, arm, number), 0)};
        Cost *own = &uniform.before[cell.side][cell.layer + 1];
        *own = plus(*own, uniform.cells[number]);
    }
    for (Side side = 0; side < SIDE_COUNT; side++)
        for (Cost *sum = uniform.before[side]; sum < uniform.before[side] + config->layers; sum++)
            sum[1] = plus(sum[1], sum[0]);
    Cost total = plus(uniform.before[SIDE_KEYS][config->layers], uniform.before[SIDE_VALUES][config->layers]);
    uniform.offer.bytes = total.bytes;
    uniform.offer.kl = total.kl;
    return uniform;
}

static void uniform_clear(Uniform *uniform) {
    g_free(uniform->cells);
    for (Side side = 0; side < SIDE_COUNT; side++)
        g_free(uniform->before[side]);
}

static const EngineType *type_of(const Uniform *uniform) {
    return uniform->offer.setting.sides[SIDE_KEYS].type;
}

static Cost between(const Uniform *uniform, Side side, int first, int end) {
    return minus(uniform->before[side][end], uniform->before[side][first]);
}

// Every pair of bands around a middle type. That is a quantized one, as the engine rotates nothing otherwise.
static void add_bands(GArray *offers, const Search *search, const Uniform *middle, Side side) {
    int layers = search->sweep->config->layers;
    const Uniform *end = search->uniforms + search->count;
    Setting setting = middle->offer.setting;
    SideSetting *own = &setting.sides[side];
    for (const Uniform *first = search->uniforms; first < end; first++)
        for (int head = first != middle; head < (first == middle ? 1 : layers); head++)
            for (const Uniform *last = search->uniforms; last < end; last++)
                for (int tail = last != middle; tail < (last == middle ? 1 : layers - head); tail++) {
                    // Two stretches have two spellings, and the longer is then the middle one.
                    if (!(head && tail) && 2 * (head + tail) > layers &&
                        engine_can_request_rotation(setting.engine, type_of(head ? first : last)))
                        continue;
                    own->first = (Band){type_of(first), head};
                    own->last = (Band){type_of(last), tail};
                    admit(offers, &setting,
                          plus(plus(between(first, side, 0, head), between(middle, side, head, layers - tail)),
                               between(last, side, layers - tail, layers)));
                }
}

// Offers of which only that side counts.
static GArray *side_offers(const Search *search, Side side) {
    const ServingEngine *engine = search->frontier->engine;
    GArray *offers = g_array_new(FALSE, FALSE, sizeof(Offer));
    const Uniform *end = search->uniforms + search->count;
    for (const Uniform *uniform = search->uniforms; uniform < end; uniform++) {
        Cost cost = between(uniform, side, 0, search->sweep->config->layers);
        if (engine->has_bands)
            admit(offers, &uniform->offer.setting, cost);
        else if (type_of(uniform)->offer != OFFER_DEFAULT)
            g_array_append_vals(offers, &(Offer){uniform->offer.setting, cost.bytes, cost.kl}, 1);
    }
    for (const Uniform *middle = search->uniforms; engine->has_bands && middle < end; middle++)
        if (engine_can_request_rotation(engine, type_of(middle)))
            add_bands(offers, search, middle, side);
    return offers;
}

static void add_pairs(const Search *search) {
    g_autoptr(GArray) keys = side_offers(search, SIDE_KEYS), values = side_offers(search, SIDE_VALUES);
    for (guint k = 0; k < keys->len; k++) {
        Offer key = g_array_index(keys, Offer, k);
        for (guint v = 0; v < values->len; v++) {
            const Offer *value = &g_array_index(values, Offer, v);
            key.setting.sides[SIDE_VALUES] = value->setting.sides[SIDE_VALUES];
            consider(search, &key.setting, (Cost){key.bytes + value->bytes, key.kl + value->kl});
        }
    }
}

// A layer or a head, and what raising it adds.
typedef struct {
    int unit;
    Cost change;
} Step;

static int compare_steps(const void *first, const void *second) {
    const Step *a = first, *b = second;
    double lead = a->change.kl / (double)a->change.bytes - b->change.kl / (double)b->change.bytes;
    return lead != 0 ? (lead > 0) - (lead < 0) : a->unit - b->unit;
}

// Raises layers or heads in the order of the KL that they save for each byte. Where they are of one size, as without
// sliding layers, no other choice of that many is better.
static void add_raised(const Search *search, const Uniform *narrow, const Uniform *wide) {
    const ModelConfig *config = search->sweep->config;
    bool by_head = search->frontier->engine->has_wide_heads;
    g_autofree Cost *changes = g_new0(Cost, MAX(cell_count(config), config->layers));
    for (int number = 0; number < cell_count(config); number++) {
        Cell cell = cell_at(config, number);
        Cost *own = &changes[by_head ? cell_number(config, (Cell){cell.layer, SIDE_KEYS, cell.head}) : cell.layer];
        *own = plus(*own, minus(wide->cells[number], narrow->cells[number]));
    }
    g_autoptr(GArray) steps = g_array_new(FALSE, FALSE, sizeof(Step));
    for (int unit = 0; unit < MAX(cell_count(config), config->layers); unit++)
        if (changes[unit].bytes > 0)
            g_array_append_vals(steps, &(Step){unit, changes[unit]}, 1);
    g_array_sort(steps, compare_steps);
    int *order = g_new(int, steps->len);
    g_ptr_array_add(search->frontier->orders, order);
    Setting setting = narrow->offer.setting;
    setting.raised = order;
    // From the wide end, as a sum from the other would lose the small prices in the rounding of a huge one.
    Cost cost = {wide->offer.bytes, wide->offer.kl};
    for (int i = (int)steps->len - 1; i >= 0; i--) {
        order[i] = g_array_index(steps, Step, i).unit;
        cost = minus(cost, g_array_index(steps, Step, i).change);
        setting.raised_count = i;
        if (i > 0)
            consider(search, &setting, cost);
    }
}

static const Uniform *find_uniform(const Search *search, TypeOffer offer) {
    for (int i = 0; i < search->count; i++)
        if (type_of(&search->uniforms[i])->offer == offer)
            return &search->uniforms[i];
    return NULL;
}

// A type with scales follows the usual one, which it then stands in for.
static void add_uniform(Search *search, const EngineType *type) {
    Frontier *frontier = search->frontier;
    const ModelConfig *config = search->sweep->config;
    if (type->unscaled && !engine_reads_scales(frontier->engine, config))
        return;
    g_autoptr(Arm) arm = engine_offered_arm(frontier->engine, type, config, &frontier->obstacle);
    if (!arm)
        return;
    Uniform uniform = uniform_of(search, arm, type);
    if (type->unscaled && !(uniform.offer.kl < SCALES_WORTH * frontier->usual.kl)) {
        uniform_clear(&uniform);
        return;
    }
    if (type->unscaled || type->offer == OFFER_USUAL)
        frontier->usual = uniform.offer;
    search->uniforms[search->count++] = uniform;
    consider(search, &uniform.offer.setting, (Cost){uniform.offer.bytes, uniform.offer.kl});
}

Frontier frontier_of(const ServingEngine *engine, const Sweep *sweep, int64_t length) {
    Frontier frontier = {.engine = engine,
                         .stock = g_array_new(FALSE, FALSE, sizeof(Offer)),
                         .any = g_array_new(FALSE, FALSE, sizeof(Offer)),
                         .orders = g_ptr_array_new_with_free_func(g_free)};
    int types = 1;
    while (engine->types[types].name)
        types++;
    g_autofree Uniform *uniforms = g_new(Uniform, types);
    Search search = {&frontier, sweep, length, uniforms, 0};
    for (const EngineType *type = engine->types; type->name; type++)
        add_uniform(&search, type);
    if (engine_has_type_per_side(engine, sweep->config))
        add_pairs(&search);
    const Uniform *wide = engine->has_wide_heads ? find_uniform(&search, OFFER_USUAL)
                          : engine->skip_flag && !config_has_latent(sweep->config)
                              ? find_uniform(&search, OFFER_DEFAULT)
                              : NULL;
    for (int i = 0; wide && i < search.count; i++)
        add_raised(&search, &uniforms[i], wide);
    for (int i = 0; i < search.count; i++)
        uniform_clear(&uniforms[i]);
    return frontier;
}

void frontier_clear(Frontier *frontier) {
    g_clear_pointer(&frontier->stock, g_array_unref);
    g_clear_pointer(&frontier->any, g_array_unref);
    g_clear_pointer(&frontier->obstacle, g_free);
    g_clear_pointer(&frontier->orders, g_ptr_array_unref);
}

Arm *offer_arm(const Offer *offer, const Sweep *sweep) {
    Arm *arm = setting_arm(&offer->setting, sweep->config);
    fp8_scales_equip(&sweep->fp8, arm);
    return arm;
}
