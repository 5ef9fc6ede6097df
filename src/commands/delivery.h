// How a command that writes a result folder begins and ends.
#pragma once

#include "job/options.h"
#include "output/folder.h"
#include "text/tokenizer.h"

// Rank 0 only, before folder_claim. `state` is all that can change the result although the options stay the same.
void delivery_name(ResultFolder *folder, const Options *options, const char *model, const GString *state);

// Collective. Tells the other ranks of the folder.
void delivery_share(ResultFolder *folder);

// Collective. Prints the folder's earlier result if it is finished; else prints and stores this one. The
// tokenizer, which may be NULL, gives the report its excerpts.
bool delivery_finish(const ResultFolder *folder, const Results *results, const Tokenizer *tokenizer, GError **error);

// The summary's first members, before those that `results` has. Takes over `particulars`.
void delivery_describe(Results *results, const Options *options, double started, json_t *particulars);
