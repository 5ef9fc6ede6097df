// Which operands a run uses. `auto` keeps what rounding adds to a KL under 10% of it, or under 2e-5.
#pragma once

#include "commands/run.h"

// Collective. Opens the run's engine, and measures its rounding floor.
bool precision_choose(Run *run, GError **error);

bool precision_is_automatic(const Run *run);

enum { PROBE_TOKENS = 256 };

// The start of the first scored window, on which the floor is measured.
Window precision_probe(const Run *run);

static inline int64_t precision_probe_length(const Run *run) {
    Window probe = precision_probe(run);
    return window_length(probe.context, probe.scored);
}

// The most KL that rounding alone can put between two passes in the run's usual operands.
double precision_noise(const Run *run);

// Whether a KL in the run's usual operands must be measured again in f32. True of one that is not finite.
bool precision_is_too_coarse(const Run *run, double kl);

// Collective. Gives the run an engine of that type.
bool precision_use(Run *run, NumberType type, GError **error);

// Whether numbers that are not finite in the engine's type would be measured again in f32.
bool precision_can_retreat(const Run *run);

// Collective, for when `what` came out of the fit text not finite: moves to f32, or fails if that is no way out.
bool precision_retreat(Run *run, const char *what, GError **error);
