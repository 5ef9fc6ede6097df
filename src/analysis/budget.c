#include "analysis/budget.h"

#include "analysis/knapsack.h"

static double size_in_bytes(const Sweep *sweep, Budget budget, int cell, Format format) {
    int64_t bytes = cell_bytes(sweep->config, cell, format, sweep->spared, budget.length);
    return budget.kind == BUDGET_MEMORY
               ? (double)bytes * (double)budget.batch + (double)format_fixed_bytes(format, sweep->config->head_size)
               : (double)bytes;
}

static double expected_kl(Budget budget, double predicted) {
    return predicted * fmax(budget.understatement, 1);
}

static bool meets(const Sweep *sweep, Budget budget, const Offer *offer) {
    if (budget.kind == BUDGET_KL)
        return expected_kl(budget, offer->kl) <= budget.limit;
    if (budget.kind == BUDGET_BITS)
        return 8.0 * (double)offer->bytes / (double)cache_values(sweep->config, budget.length) <= budget.limit;
    size_t scales = offer->setting.sides[SIDE_KEYS].type->unscaled ? side_count(sweep->config) * sizeof(float) : 0;
    return (double)offer->bytes * (double)budget.batch + (double)scales <= budget.limit;
}

const Offer *budget_pick(const Sweep *sweep, Budget budget, const GArray *offers) {
    const Offer *smallest = (const Offer *)offers->data, *finest = smallest + offers->len - 1;
    while (budget.kind == BUDGET_KL && smallest < finest && !meets(sweep, budget, smallest))
        smallest++;
    while (budget.kind != BUDGET_KL && smallest < finest && !meets(sweep, budget, finest))
        finest--;
    return budget.kind == BUDGET_KL ? smallest : finest;
}

static Arm *allocate_in_engine(const Sweep *sweep, Budget budget) {
    g_auto(Frontier) frontier = frontier_of(budget.engine, sweep, budget.length);
    Arm *plan = offer_arm(budget_pick(sweep, budget, budget.any_kernels ? frontier.any : frontier.stock), sweep);
    g_free(plan->name);
    plan->name = g_strdup("plan");
    return plan;
}

Arm *budget_allocate(const Sweep *sweep, Budget budget) {
    if (budget.engine)
        return allocate_in_engine(sweep, budget);
    int cells = cell_count(sweep->config), count = (int)sweep->choices->len;
    g_autofree Item *items = g_new0(Item, cells * count);
    for (int i = 0; i < cells * count; i++) {
        int format = sweep_choice(sweep, i % count);
        double size = size_in_bytes(sweep, budget, i / count, sweep_format(sweep, format));
        double kl = fmax(sweep_price(sweep, i / count, format)->kl, 0); // 0 before it is priced
        items[i] = budget.kind == BUDGET_KL ? (Item){size, expected_kl(budget, kl)} : (Item){kl, size};
    }
    double values = (double)cache_values(sweep->config, budget.length);
    g_autofree int *picks = g_new0(int, cells);
    knapsack_solve(picks, items, cells, count, budget.kind == BUDGET_BITS ? budget.limit * values / 8 : budget.limit);
    Arm *plan = arm_uniform("plan", sweep->config, (Format){0}, (Format){0});
    for (int cell = 0; cell < cells; cell++)
        plan->formats[cell] = sweep_format(sweep, sweep_choice(sweep, picks[cell]));
    sweep_equip(sweep, plan);
    return plan;
}

double budget_spent(const Sweep *sweep, Budget budget, const Arm *plan) {
    if (budget.kind == BUDGET_KL)
        return expected_kl(budget, sweep_predict(sweep, plan));
    return budget.kind == BUDGET_BITS
               ? arm_bits(plan, budget.length)
               : (double)arm_bytes(plan, budget.length) * (double)budget.batch + (double)arm_fixed_bytes(plan);
}

double round_up_for_user(double value) {
    double unit = pow(10, floor(log10(value)) - 2);
    return (floor(value / unit) + 1) * unit;
}

bool budget_check_engine(const Sweep *sweep, Budget budget, GError **error) {
    if (!budget.engine)
        return true;
    g_auto(Frontier) frontier = frontier_of(budget.engine, sweep, budget.length);
    return frontier.usual.setting.engine ||
           fail_input(error, "%s has no quantized cache for this model: %s", budget.engine->name, frontier.obstacle);
}

bool budget_check(const Sweep *sweep, Budget budget, GError **error) {
    Budget nothing = budget;
    nothing.limit = 0;
    g_autoptr(Arm) nearest = budget_allocate(sweep, nothing);
    double least = budget_spent(sweep, budget, nearest);
    if (least <= budget.limit)
        return true;
    if (budget.kind == BUDGET_KL)
        return fail_input(error, "no plan is predicted to reach --max-kl %g; the nearest is --max-kl %g", budget.limit,
                          round_up_for_user(least));
    bool in_bits = budget.kind == BUDGET_BITS;
    g_autofree char *flag = g_strdup_printf(in_bits ? "--bits %g" : "--memory %.10gMiB",
                                            round_up_for_user(in_bits ? least : ldexp(least, -20)));
    if (budget.engine)
        return fail_input(error, "no setting of %s is that small; the nearest is %s", budget.engine->name, flag);
    return fail_input(error,
                      "no plan is that small at a length of %" G_GINT64_FORMAT
                      ", with %d sinks and %d recent tokens in 16 "
                      "bits; the nearest is %s",
                      budget.length, sweep->spared.sinks, sweep->spared.recent, flag);
}
