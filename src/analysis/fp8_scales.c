#include "analysis/fp8_scales.h"

// Half of E4M3's least number, which as a tie rounds to zero.
static const float E4M3_FLUSHED = 0x1p-10f;

typedef struct {
    double all, clipped, flushed;
} Tally;

static void count_losses(Tally *tally, const Magnitudes *magnitudes, float scale) {
    tally->all += magnitudes->zeros;
    for (int bin = 0; bin < MAGNITUDE_BINS; bin++) {
        float edge = magnitude_bin_edge(bin);
        tally->all += magnitudes->counts[bin];
        tally->clipped += edge > scale * E4M3_MAX ? magnitudes->counts[bin] : 0;
        tally->flushed += edge <= scale * E4M3_FLUSHED ? magnitudes->counts[bin] : 0;
    }
}

// For `count` cells that share a scale.
static void fit_cells(float *scales, Tally *tally, Scaling scaling, const Spot *const *spots, int windows, int first,
                      int count) {
    int highest = -1, next = -1, highest_window = 0;
    for (int window = 0; window < windows; window++) {
        int top = -1;
        for (int cell = first; cell < first + count; cell++)
            top = MAX(top, magnitudes_top(&spots[window][cell].magnitudes));
        next = MAX(next, MIN(top, highest));
        highest_window = top > highest ? window : highest_window;
        highest = MAX(highest, top);
    }
    if (scaling == SCALING_NONE)
        highest = next = -1;
    for (int cell = first; cell < first + count; cell++) {
        scales[cell] = e4m3_scale_for(highest);
        for (int window = 0; window < windows; window++)
            count_losses(tally, &spots[window][cell].magnitudes,
                         e4m3_scale_for(window == highest_window ? next : highest));
    }
}

Fp8Scales fp8_scales_fit(const ModelConfig *config, const Spot *const *spots, int windows) {
    Fp8Scales fp8;
    for (Scaling scaling = 0; scaling < SCALING_COUNT; scaling++) {
        Tally tally = {0};
        fp8.scales[scaling] = g_new(float, cell_count(config));
        for (int first = 0, count; first < cell_count(config); first += count) {
            count = scaling == SCALING_BY_HEAD ? 1 : side_heads(config, cell_at(config, first).side);
            fit_cells(fp8.scales[scaling], &tally, scaling, spots, windows, first, count);
        }
        double all = windows > 1 || scaling == SCALING_NONE ? tally.all : NAN;
        fp8.losses[scaling] = (Fp8Losses){tally.clipped / all, tally.flushed / all};
    }
    return fp8;
}

void fp8_scales_clear(Fp8Scales *fp8) {
    for (Scaling scaling = 0; scaling < SCALING_COUNT; scaling++)
        g_clear_pointer(&fp8->scales[scaling], g_free);
}

void fp8_scales_equip(const Fp8Scales *fp8, Arm *arm) {
    const ModelConfig *config = arm->config;
    for (int number = 0; number < cell_count(config) && fp8->scales[SCALING_BY_LAYER]; number++) {
        Cell cell = cell_at(config, number);
        if (arm->formats[number].kind != FORMAT_SCALED_E4M3)
            continue;
        if (!arm->scales)
            arm->scales = g_new0(float, side_count(config) * SCALES_MAX);
        arm->scales[side_number(config, cell.layer, cell.side) * SCALES_MAX] = fp8->scales[SCALING_BY_LAYER][number];
    }
}
