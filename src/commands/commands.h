// One function a command. The first group is collective, and fails on all ranks or none; the rest run on one rank.
#pragma once

#include "job/options.h"

bool command_calibrate(Options *options, GError **error);
bool command_evaluate(Options *options, GError **error);
bool command_allocate(Options *options, GError **error);
bool command_extract(Options *options, GError **error);
bool command_weights(Options *options, GError **error);
bool command_size(Options *options, GError **error);
bool command_generate(Options *options, GError **error);
bool command_selftest(Options *options, GError **error);

bool command_export(Options *options, GError **error);
bool command_show(Options *options, GError **error);
bool command_tokenize(Options *options, GError **error);
bool command_fetch(Options *options, GError **error);
