#pragma once

#include "output/results.h"
#include "report/page.h"

// Every head that `extract` kept, in HTML.
void page_thumbnails(Page *page, const Results *results);
