#include "analysis/weight_trial.h"

int weight_trials_recommend(const WeightTrial *trials, const Measurements *measurements, double max_kl) {
    int best = 0;
    for (int i = 1; i < measurements->count; i++) {
        Figures figures = measurements->arms[i].figures;
        int64_t saved = trials[best].size.bytes - trials[i].size.bytes;
        if (trials[i].format->gguf_file_type >= 0 && fmax(figures.kl_high, figures.mean_kl) <= max_kl &&
            (saved > 0 || (saved == 0 && figures.mean_kl < measurements->arms[best].figures.mean_kl)))
            best = i;
    }
    return best;
}
