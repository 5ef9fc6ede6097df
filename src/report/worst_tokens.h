#pragma once

#include "output/results.h"
#include "report/page.h"
#include "text/tokenizer.h"

// Each arm's tokens of highest KL in their text, in HTML. Without a tokenizer the text is ids.
void page_worst_tokens(Page *page, const Results *results, const Tokenizer *tokenizer);
