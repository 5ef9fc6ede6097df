// One target for each parser, chosen by the variable FUZZ_TARGET. It works in the current folder.
#pragma once

#include <stdint.h>

#include "base/error.h"

// Whether the parser takes the input. It aborts if the parser breaks a promise.
bool target_run(GBytes *input, GError **error);

// The same for libFuzzer and AFL++.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
