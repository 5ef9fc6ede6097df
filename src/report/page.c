#include "report/page.h"

#include <string.h>

void page_write(Page *page, const char *text) {
    g_autofree char *valid = g_utf8_make_valid(text, -1);
    bool html = page_is_html(page);
    for (const char *at = valid; *at; at = g_utf8_next_char(at)) {
        gunichar letter = g_utf8_get_char(at);
        if (html && (letter == '<' || letter == '>' || letter == '&' || letter == '"'))
            g_string_append_printf(page->text, "&#%u;", letter);
        else if (!html && (letter == '\n' || letter == '\t'))
            g_string_append(page->text, letter == '\n' ? "\\n" : "\\t");
        else if (g_unichar_iscntrl(letter) && letter != '\n' && letter != '\t')
            g_string_append_printf(page->text, "\\x%02x", letter);
        else
            g_string_append_unichar(page->text, letter);
    }
}

void page_markup(Page *page, const char *format, ...) {
    FORMATTED(markup, format);
    if (page_is_html(page))
        g_string_append(page->text, markup);
}

void page_element(Page *page, const char *opening, const char *text) {
    page_markup(page, "<%s>", opening);
    page_write(page, text);
    page_markup(page, "</%.*s>", (int)strcspn(opening, " "), opening);
}

static void add_line(Page *page, const char *opening, const char *text) {
    page_element(page, opening, text);
    g_string_append_c(page->text, '\n');
}

void page_say(Page *page, const char *format, ...) {
    FORMATTED(text, format);
    add_line(page, "p", text);
}

void page_warn(Page *page, const char *format, ...) {
    FORMATTED(text, format);
    add_line(page, "p class=warning", text);
}

void page_answer(Page *page, const char *format, ...) {
    FORMATTED(text, format);
    add_line(page, "p class=answer", text);
}

void page_introduce(Page *page, const char *format, ...) {
    FORMATTED(text, format);
    page_gap(page);
    add_line(page, "p class=lead", text);
    page_gap(page);
}

void page_gap(Page *page) {
    if (!page_is_html(page) && !g_str_has_suffix(page->text->str, "\n\n"))
        g_string_append_c(page->text, '\n');
}

void page_heading(Page *page, const char *title) {
    if (page_is_html(page))
        add_line(page, "h2", title);
}

void page_fold(Page *page, const char *title, bool is_open) {
    page_markup(page, "<details%s>", is_open ? " open" : "");
    if (page_is_html(page))
        add_line(page, "summary", title);
}

void page_end_fold(Page *page) {
    page_markup(page, "</details>\n");
}
