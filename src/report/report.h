// A result for people to read.
#pragma once

#include "output/results.h"
#include "text/tokenizer.h"

// On stdout, from the summary alone, so that a new run and a stored one print the same.
void report_print(const json_t *summary);

// report.html. `job` is the text of job.yaml. Without a tokenizer, excerpts of the text are ids.
GString *report_html(const Results *results, const char *job, const Tokenizer *tokenizer);
