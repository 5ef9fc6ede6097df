#include "report/scores.h"

Scores scores_find(const Results *results, const char *group) {
    const Dataset *kl = results_find(results, group, "/scores/kl"),
                  *tokens = results_find(results, group, "/scores/tokens"),
                  *names = results_find(results, group, "/arms/names");
    if (!kl || !tokens || !names)
        return (Scores){0};
    return (Scores){.arms = (int)kl->dimensions[0].size,
                    .spans = kl->dimensions[1].size,
                    .context = tokens->dimensions[1].size - kl->dimensions[2].size - 1,
                    .scored = kl->dimensions[2].size,
                    .length = tokens->dimensions[1].size,
                    .kl = kl->data,
                    .tokens = tokens->data,
                    .names = names};
}
