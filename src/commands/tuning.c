#include "commands/tuning.h"

#include "base/log.h"
#include "commands/verify.h"

// Each try aims at this share of the limit. A plan that holds is kept if it reaches NEAR_ENOUGH of the limit, which is
// within about a sixth of a bit, or after TRIES.
static const double AIM = 0.9, NEAR_ENOUGH = 0.78;
enum { TRIES = 4 };

static bool measure_bound(double *bound, Run *run, const Sweep *sweep, Arm *plan, GError **error) {
    g_autoptr(Arm) reference = arm_reference(sweep->config);
    g_autoptr(GPtrArray) arms = g_ptr_array_new();
    g_ptr_array_add(arms, reference);
    g_ptr_array_add(arms, plan);
    *bound = 0;
    for (Set set = SET_TUNING; set <= SET_TUNING_RECALL && samples_count(&run->inputs.sets[set]); set++) {
        g_auto(Measurements) measured = {0};
        if (!verify_arms(&measured, run, set, arms, sweep, error))
            return false;
        *bound = fmax(*bound, fmax(measured.arms[1].figures.mean_kl, measured.arms[1].figures.kl_high));
    }
    return true;
}

Arm *tuning_find_plan(double *nearest, Run *run, const Sweep *sweep, Budget budget, GError **error) {
    g_autoptr(Arm) best = NULL;
    double limit = budget.limit;
    budget.limit *= AIM * AIM * AIM; // an upper bound lies above the mean that is predicted
    for (int tries = 0; tries < TRIES || !best; tries++) {
        g_autoptr(Arm) plan = budget_allocate(sweep, budget);
        if (best && arm_bytes(plan, budget.length) >= arm_bytes(best, budget.length))
            break;
        double predicted = sweep_predict(sweep, plan), bound;
        if (!measure_bound(&bound, run, sweep, plan, error))
            return NULL;
        log_say("%.2f bits: KL predicted %.3g, measured at most %.3g", arm_bits(plan, budget.length), predicted, bound);
        if (bound <= limit) {
            arm_free(best);
            best = g_steal_pointer(&plan);
            if (bound >= NEAR_ENOUGH * limit || bound == 0)
                break;
        } else if (!best && (predicted > budget.limit || predicted == 0)) { // there is no finer plan
            *nearest = round_up_for_user(bound);
            return g_steal_pointer(&plan);
        }
        budget.limit = predicted * AIM * limit / bound;
    }
    return g_steal_pointer(&best);
}
