// Each scored token's KL on one set of spans, as the results hold it.
#pragma once

#include "output/results.h"

typedef struct {
    int arms; // the first is the reference; 0 if the run has no such spans
    int64_t spans, context, scored, length;
    const float *kl;       // [arm][span][scored]
    const int32_t *tokens; // [span][length]
    const Dataset *names;
} Scores;

// `group` is "", "/long" or "/recall".
Scores scores_find(const Results *results, const char *group);

static inline const char *scores_arm_name(const Scores *scores, int arm) {
    return (const char *)scores->names->data + arm * scores->names->element_bytes;
}
