#pragma once

#include "report/page.h"

// All that comes before the content of a page of HTML.
void page_open_html(Page *page, const char *title);
