// Scores windows. Logits exist one tile of rows and vocabulary at a time.
#pragma once

#include "pass/forward.h"

typedef struct {
    float kl;   // from the reference's distribution to the arm's, in nats
    float nll;  // of the text's next token
    float top1; // 1 if the arm's most likely token is the reference's, else 0
} TokenScore;

// Both fill [arm][scored]. The first arm is `ref`. `held_bytes` are the caller's, for the engine's peak.
bool score_window(TokenScore *scores, Engine *engine, Window window, Arms arms, GError **error);
bool score_outcomes(TokenScore *out, const Outcome *outcomes, int count, Window window, size_t held_bytes,
                    GError **error);

// Means over positions of the cosine between two rows of logits.
typedef struct {
    double cosine; // each less its mean, which changes no probability
    double raw_cosine;
} Alignment;

// Of the last outcome against the first: fills [scored], and adds to `sum`.
bool score_alignment(TokenScore *out, Alignment *sum, const Outcome *outcomes, int count, Window window,
                     GError **error);

// What score_outcomes takes of the device.
size_t score_bytes(const Engine *engine, Window window, int count);

// How far the second of two outcomes is from the first.
typedef struct {
    double mean_kl;
    double largest_gap; // between their log-probabilities, over all positions and tokens
} Distance;

// Only the mean KL, which is quicker, unless `with_gap`.
bool score_distance(Distance *distance, const Outcome outcomes[2], Window window, bool with_gap, GError **error);

static inline bool scores_are_finite(const TokenScore *scores, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(scores[i].kl) || !isfinite(scores[i].nll))
            return false;
    return true;
}
