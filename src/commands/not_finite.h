// The errors of a run whose numbers are not finite. Each names the first layer at fault, and gives false.
#pragma once

#include "commands/run.h"

bool not_finite_in_window(const Run *run, Window window, const Arm *arm, GError **error);

// `what` was computed from the fit text, with an exact cache.
bool not_finite_in_fit_text(const Run *run, const char *what, GError **error);

// `error` says that something inside `layer` is not finite. If that began earlier, it is replaced.
bool not_finite_trace_back(const Run *run, Batch batch, int layer, GError **error);

// True if all of [arm][scored] are finite.
bool check_finite(const Run *run, const TokenScore *scores, Window window, Arms arms, GError **error);
