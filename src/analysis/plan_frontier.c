// With a price on bytes, each cell picks its format alone, and no plan of that size has less KL. So this needs no
// search.
#include "analysis/plan_frontier.h"

#include <math.h>

// Prices are in nats a bit, and a bit more quarters the KL.
enum { HIGHEST_EXPONENT = 30, LOWEST_EXPONENT = -70 };
static const double SPACING_BITS = 0.25;

static PlanCost best_at_price(const PlanCost *offers, int cells, int choices, double price) {
    PlanCost total = {0};
    for (int cell = 0; cell < cells; cell++, offers += choices) {
        PlanCost best = offers[0];
        for (int i = 1; i < choices; i++)
            if (offers[i].kl - best.kl < price * (best.bits - offers[i].bits))
                best = offers[i];
        total = (PlanCost){total.bits + best.bits, total.kl + best.kl};
    }
    return total;
}

GArray *plan_frontier(const Sweep *sweep, int64_t length) {
    int cells = cell_count(sweep->config), choices = (int)sweep->choices->len;
    g_autofree PlanCost *offers = g_new0(PlanCost, cells * choices);
    for (int i = 0; i < cells * choices; i++) {
        int format = sweep_choice(sweep, i % choices);
        int64_t bytes = cell_bytes(sweep->config, i / choices, sweep_format(sweep, format), sweep->spared, length);
        offers[i] = (PlanCost){8.0 * (double)bytes / (double)cache_values(sweep->config, length),
                               sweep_price(sweep, i / choices, format)->kl};
    }
    GArray *plans = g_array_new(FALSE, FALSE, sizeof(PlanCost));
    double last_bits = -INFINITY;
    for (int exponent = HIGHEST_EXPONENT; exponent >= LOWEST_EXPONENT; exponent--) {
        PlanCost plan = best_at_price(offers, cells, choices, ldexp(1, exponent));
        if (plan.bits > last_bits + (exponent > LOWEST_EXPONENT ? SPACING_BITS : 0)) {
            g_array_append_val(plans, plan);
            last_bits = plan.bits;
        }
    }
    return plans;
}
