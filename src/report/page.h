// What a result is written on: a terminal, or report.html. Both get the same sentences, tables and heat maps. All text
// is taken as text, since names, prompts and a model's output can hold markup or a terminal's control codes.
#pragma once

#include <glib.h>

typedef enum { PAGE_PLAIN, PAGE_COLOURED, PAGE_HTML } Medium;

typedef struct {
    Medium medium;
    GString *text;
} Page;

static inline bool page_is_html(const Page *page) {
    return page->medium == PAGE_HTML;
}

// The rest of a line, and the whole of one or a paragraph. A warning stands out in HTML, and so does the answer.
void page_write(Page *page, const char *text);
void page_say(Page *page, const char *format, ...) G_GNUC_PRINTF(2, 3);
void page_warn(Page *page, const char *format, ...) G_GNUC_PRINTF(2, 3);
void page_answer(Page *page, const char *format, ...) G_GNUC_PRINTF(2, 3);

// A sentence above a table or a picture.
void page_introduce(Page *page, const char *format, ...) G_GNUC_PRINTF(2, 3);

// An empty line on a terminal.
void page_gap(Page *page);

// These do nothing on a terminal. A reader can hide and show what lies between the last two.
void page_heading(Page *page, const char *title);
void page_fold(Page *page, const char *title, bool is_open);
void page_end_fold(Page *page);

// In HTML only. The strings of `format` are not escaped.
void page_markup(Page *page, const char *format, ...) G_GNUC_PRINTF(2, 3);

// An element of HTML that holds text. `opening` is its name and attributes.
void page_element(Page *page, const char *opening, const char *text);

// Declares `name` as the formatted arguments of a variadic function, from `format` on.
#define FORMATTED(name, format)                                                                                        \
    va_list arguments;                                                                                                 \
    va_start(arguments, format);                                                                                       \
    g_autofree char *(name) = g_strdup_vprintf(format, arguments);                                                     \
    va_end(arguments)
