#include "report/arm_plots.h"

#include <math.h>

#include "report/arm_table.h"
#include "report/plot.h"
#include "report/scores.h"

enum { POSITION_BINS = 16, CELL_POINTS_MAX = 600 };

// Beyond this, settings only keep more layers in 16 bits, and would crowd the rest into a corner.
static const double PLOTTED_BITS = 10;

static const Axis MEASURED_KL = {"measured KL, nats", true}, PREDICTED_KL = {"predicted KL, nats", true};

// The reference is arm 0, and has no KL to show.
static Look look_of(size_t arm, Line line) {
    return (Look){(int)MAX(arm, 1) - 1, (int)MAX(arm, 1) - 1, line};
}

static void add_measurement(Plot *plot, const json_t *arm, double x, double y) {
    double low = json_member_number(arm, "kl_low"), high = json_member_number(arm, "kl_high");
    plot_point(plot, (Point){x, y, low, high, DOT_FILLED}, "%s: %.2f bits, measured KL %.3g at %d tokens",
               json_member_text(arm, "arm", ""), json_member_number(arm, "bits"), json_member_number(arm, "mean_kl"),
               json_member_count(arm, "length"));
}

void page_intervals(Page *page, const json_t *summary) {
    const json_t *arms = json_object_get(summary, "arms");
    Plot *plot = plot_new(PLOT_WIDE, MEASURED_KL, (Axis){0});
    for (size_t i = 1; i < json_array_size(arms); i++) {
        const json_t *arm = json_array_get(arms, i);
        g_autofree char *name =
            g_strdup_printf("%s, %.2f bits", json_member_text(arm, "arm", ""), json_member_number(arm, "bits"));
        plot_name_row(plot, name);
        plot_series(plot, NULL, look_of(i, LINE_NONE));
        add_measurement(plot, arm, json_member_number(arm, "mean_kl"), (double)i - 1);
    }
    g_autofree char *provenance = arm_provenance(summary, json_array_get(arms, 0));
    page_plot(page, plot, "Mean KL from %s with its 95%% interval, %s. A KL of 0 has no mark.",
              json_member_text(json_array_get(arms, 0), "arm", ""), provenance);
}

static void add_predicted(Plot *plot, const char *name, Look look, const json_t *settings) {
    g_autofree char *title = g_strconcat(name, ", predicted", NULL);
    plot_series(plot, title, look);
    size_t i;
    json_t *setting;
    json_array_foreach(settings, i, setting) {
        double bits = json_member_number(setting, "bits"), kl = json_member_number(setting, "predicted_kl");
        if (bits <= PLOTTED_BITS)
            plot_point(plot, (Point){bits, kl, .dot = look.line == LINE_NONE ? DOT_HOLLOW : DOT_SMALL},
                       "%s: %.2f bits, predicted KL %.3g", json_member_text(setting, "setting", name), bits, kl);
    }
}

void page_kl_against_bits(Page *page, const json_t *summary) {
    Plot *plot = plot_new(PLOT_WIDE, (Axis){"bits a value", false}, (Axis){"KL from ref, nats", true});
    const json_t *engines = json_object_get(summary, "engines"), *arms = json_object_get(summary, "arms");
    add_predicted(plot, "the best plan of each size", (Look){.line = LINE_DASHED},
                  json_object_get(summary, "frontier"));
    size_t i;
    json_t *each;
    json_array_foreach(engines, i, each)
        add_predicted(plot, json_member_text(each, "engine", ""), look_of(i + 2, LINE_NONE),
                      json_object_get(each, "settings"));
    json_array_foreach(arms, i, each) {
        const char *name = json_member_text(each, "arm", "");
        if (!json_object_get(each, "mean_kl")) {
            g_autoptr(json_t) alone = json_pack("[O]", each);
            add_predicted(plot, name, (Look){0}, alone);
        } else if (json_member_count(each, "length") == window_length_of(summary)) {
            g_autofree char *title = g_strconcat(name, ", measured", NULL);
            Look look = look_of(i, LINE_NONE);
            plot_series(plot, title, (Look){engines ? 0 : look.colour, look.shape, LINE_NONE});
            add_measurement(plot, each, json_member_number(each, "bits"), json_member_number(each, "mean_kl"));
        }
    }
    plot_level(plot, json_member_number(summary, "safe_kl"), "--safe-kl");
    page_plot(page, plot,
              "KL at %d tokens against size at %d. Lower and further left is better; bars are 95%% intervals.",
              window_length_of(summary), json_member_count(summary, "served_length"));
}

// An exact sweep leaves the prices of other formats and layers as they were.
static void add_cell_predictions(Page *page, const Results *results) {
    const Dataset *by_gradient = results_find(results, "/sweep", "/kl_gradient"),
                  *by_pass = results_find(results, "/sweep", "/kl");
    if (!by_gradient || !by_pass)
        return;
    const double *predicted = by_gradient->data, *measured = by_pass->data;
    g_autoptr(GArray) points = g_array_new(FALSE, FALSE, sizeof(Point));
    for (size_t i = 0; i < dataset_bytes(by_pass) / sizeof(double); i++)
        if (isfinite(measured[i]) && measured[i] != predicted[i])
            g_array_append_vals(points, &(Point){predicted[i], measured[i], .dot = DOT_SMALL}, 1);
    Plot *plot = plot_new(PLOT_HALF, PREDICTED_KL, MEASURED_KL);
    plot_series(plot, NULL, (Look){.colour = 1});
    guint shown = MIN(points->len, CELL_POINTS_MAX);
    for (guint i = 0; i < shown; i++)
        plot_point(plot, g_array_index(points, Point, (size_t)i * points->len / shown), "%s", "");
    plot_diagonal(plot);
    page_plot(page, plot, "Single cells at %d tokens: %u of the %u prices that the exact sweep measured.",
              window_length_of(results->summary), shown, points->len);
}

void page_predictions(Page *page, const Results *results) {
    Plot *plot = plot_new(PLOT_HALF, PREDICTED_KL, MEASURED_KL);
    size_t i;
    json_t *arm;
    json_array_foreach(json_object_get(results->summary, "arms"), i, arm) {
        plot_series(plot, json_member_text(arm, "arm", ""), look_of(i, LINE_NONE));
        add_measurement(plot, arm, json_member_number(arm, "predicted_kl"), json_member_number(arm, "mean_kl"));
    }
    plot_diagonal(plot);
    page_plot(page, plot,
              "Predicted against measured, at %d tokens. Above the dotted line, the prediction was too low.",
              window_length_of(results->summary));
    add_cell_predictions(page, results);
}

static void add_positions(Page *page, const Scores *scores, PlotSize size) {
    Plot *plot = plot_new(size, (Axis){"position in the span, tokens", false}, MEASURED_KL);
    int64_t bins = MIN(POSITION_BINS, scores->scored);
    for (int arm = 1; arm < scores->arms; arm++) {
        plot_series(plot, scores_arm_name(scores, arm), look_of(arm, LINE_SOLID));
        for (int64_t bin = 0; bin < bins; bin++) {
            int64_t first = scores->scored * bin / bins, end = scores->scored * (bin + 1) / bins;
            double kl = 0;
            for (int64_t span = 0; span < scores->spans; span++)
                for (int64_t i = first; i < end; i++)
                    kl += scores->kl[(arm * scores->spans + span) * scores->scored + i];
            kl /= (double)(scores->spans * (end - first));
            plot_point(plot, (Point){(double)scores->context + (double)(first + end - 1) / 2, kl, .dot = DOT_FILLED},
                       "%" G_GINT64_FORMAT "-%" G_GINT64_FORMAT ": %.3g", scores->context + first,
                       scores->context + end - 1, kl);
        }
    }
    page_plot(page, plot, "Mean KL by position, measured on spans of %" G_GINT64_FORMAT " tokens.", scores->length);
}

void page_kl_by_position(Page *page, const Results *results) {
    Scores usual = scores_find(results, ""), served = scores_find(results, "/long");
    // A plan's stands beside its predictions.
    PlotSize size = json_object_get(results->summary, "rival") ? PLOT_HALF : PLOT_WIDE;
    add_positions(page, &usual, size);
    add_positions(page, &served, size);
}
