#include "pass/spot_meter.h"

#include "base/random.h"

// A cell's price is then within about a tenth in one window, and an arm's far closer.
enum { DRAWS = 256 };

SpotMeter spot_meter_new(Pass *pass, const Shortlist *shortlist, uint64_t key) {
    Arena *arena = &pass->arena;
    int heads = side_heads(pass->config, SIDE_VALUES), size = pass->config->head_size;
    int64_t draws = MIN(DRAWS, pass->rows), drawn = heads * draws;
    SpotMeter meter = {
        .pass = pass,
        .shortlist = shortlist,
        .key = key,
        .draws = draws,
        .formats = arena_upload(arena, (shortlist ? shortlist : &(Shortlist){0})->formats, sizeof shortlist->formats),
        .scales = arena_allocate(arena, SCALES_MAX * sizeof(float)),
        .squares = arena_matrix(arena, TYPE_F32, pass->rows, MAX(heads, pass->config->heads)),
        .vectors = arena_matrix(arena, TYPE_F32, drawn, size),
        .gradients = arena_matrix(arena, TYPE_F32, drawn, size),
        .errors = arena_matrix(arena, TYPE_F32, drawn, size),
        .dots = arena_matrix(arena, TYPE_F32, SHORTLIST_MAX, drawn),
        .sources = arena_allocate(arena, drawn * sizeof(int32_t)),
        .host_sources = arena_on_host(arena, drawn * sizeof(int32_t)),
        .weights = arena_on_host(arena, drawn * sizeof(double))};
    meter.host_squares = arena_on_host(arena, matrix_bytes(meter.squares));
    meter.host_dots = arena_on_host(arena, matrix_bytes(meter.dots));
    return meter;
}

// The vectors of one role in one layer: in each row, `group` for each of `cells`.
typedef struct {
    Matrix vectors, gradients;
    int cells, group;
} Population;

// Runs over the places of a cell's vectors among all, as `source`.
#define FOR_MEMBERS(all, cell)                                                                                         \
    for (int64_t row = 0, width = (int64_t)(all).cells * (all).group; row < (all).vectors.rows; row++)                 \
        for (int64_t source = row * width + (cell) * (all).group, end = source + (all).group; source < end; source++)

// The squared gradient from which a vector is sure to be drawn: all chances then sum to the draws, or to fewer.
static double sure_from(const SpotMeter *meter, Population all, int cell) {
    double threshold = INFINITY;
    for (int64_t sure_before = -1;;) {
        int64_t sure = 0;
        double rest = 0;
        FOR_MEMBERS(all, cell) {
            sure += meter->host_squares[source] >= threshold;
            rest += meter->host_squares[source] < threshold ? meter->host_squares[source] : 0;
        }
        if (sure <= sure_before || sure >= meter->draws || rest == 0)
            return threshold;
        sure_before = sure;
        threshold = rest / (double)(meter->draws - sure);
    }
}

// Systematic sampling: a draw wherever the running sum of the chances passes a whole number.
static void draw(const SpotMeter *meter, Population all, int cell, uint64_t key) {
    int32_t *sources = meter->host_sources + cell * meter->draws;
    double *weights = meter->weights + cell * meter->draws;
    double threshold = sure_from(meter, all, cell), sum = random_uniform(key);
    int64_t count = 0;
    FOR_MEMBERS(all, cell) {
        double share = meter->host_squares[source] / threshold, chance = share < 1 ? share : 1;
        sum += chance;
        if (sum >= (double)(count + 1) && count < meter->draws) {
            sources[count] = (int32_t)source;
            weights[count++] = 1 / chance;
        }
    }
    for (; count < meter->draws; count++) {
        sources[count] = 0;
        weights[count] = 0;
    }
}

static void gather_sample(const SpotMeter *meter, Population all, uint64_t key) {
    Device *device = meter->pass->device;
    int size = meter->pass->config->head_size;
    int64_t members = all.vectors.rows * all.cells * all.group, drawn = all.cells * meter->draws;
    device->ops.head_dots(device, meter->squares.data, all.gradients, all.gradients, size);
    device->ops.download(device, meter->host_squares, meter->squares.data, members * sizeof(float));
#pragma omp parallel for
    for (int cell = 0; cell < all.cells; cell++)
        draw(meter, all, cell, random_key(key, cell));
    device->ops.upload(device, meter->sources, meter->host_sources, drawn * sizeof(int32_t));
    device->ops.gather(device, matrix_rows(meter->vectors, 0, drawn), pass_scratch(all.vectors, members, size),
                       meter->sources);
    device->ops.gather(device, matrix_rows(meter->gradients, 0, drawn), pass_scratch(all.gradients, members, size),
                       meter->sources);
}

static void price_role(const SpotMeter *meter, Spot *spots, int layer, int role, Population all, double scale) {
    Device *device = meter->pass->device;
    const Shortlist *list = meter->shortlist;
    int size = meter->pass->config->head_size;
    int64_t drawn = all.cells * meter->draws;
    Matrix errors = matrix_rows(meter->errors, 0, drawn);
    gather_sample(meter, all, random_key(meter->key, layer * ROLE_COUNT + role));
    int priced = 0;
    for (int format = 0; format < list->count; format++) {
        if (!list->serves[format][role])
            continue;
        device->ops.quantize(device, &(Quantize){.out = errors,
                                                 .in = matrix_rows(meter->vectors, 0, drawn),
                                                 .formats = meter->formats + format,
                                                 .head_size = size,
                                                 .difference = true,
                                                 .scales = meter->scales});
        device->ops.head_dots(device, (float *)meter->dots.data + priced++ * drawn, errors,
                              matrix_rows(meter->gradients, 0, drawn), size);
    }
    if (priced)
        device->ops.download(device, meter->host_dots, meter->dots.data, priced * drawn * sizeof(float));
    const float *dot = meter->host_dots;
    for (int format = 0; format < list->count; format++)
        for (int64_t i = 0; i < drawn && list->serves[format][role]; i++, dot++) {
            SpotPrices *prices = &spots[i / meter->draws].prices;
            (role == ROLE_QUERIES ? prices->queries : prices->stored)[format] +=
                meter->weights[i] * (*dot * scale) * (*dot * scale) / 2;
        }
}

void spot_meter_side(const SpotMeter *meter, Spot *spots, int layer, Side side, Matrix host_vectors,
                     const AttentionGradients *gradients, double gradient_scale) {
    const Pass *pass = meter->pass;
    const ModelConfig *config = pass->config;
    int heads = side_heads(config, side), size = config->head_size, top = -1;
    spots += cell_number(config, (Cell){layer, side, 0});
#pragma omp parallel for reduction(max : top)
    for (int head = 0; head < heads; head++) {
        magnitudes_add(&spots[head].magnitudes, matrix_cols(host_vectors, head * size, size));
        top = MAX(top, magnitudes_top(&spots[head].magnitudes));
    }
    // The window's own scale stands in for the final one: both are powers of two, and so round alike.
    pass->device->ops.upload(pass->device, meter->scales, &(float){e4m3_scale_for(top)}, sizeof(float));
    price_role(meter, spots, layer, side,
               (Population){pass->now.exact[side], side == SIDE_KEYS ? gradients->keys : gradients->values, heads, 1},
               gradient_scale);
    if (side == SIDE_KEYS && !config_has_latent(config))
        price_role(meter, spots, layer, ROLE_QUERIES,
                   (Population){pass->now.queries, gradients->queries, heads, config->heads / heads}, gradient_scale);
}
