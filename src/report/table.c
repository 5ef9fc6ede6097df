#include "report/table.h"

#include <math.h>

typedef struct {
    ColumnKind kind;
    int width;
} Column;

typedef struct {
    guint first, end; // in `cells`
    bool stressed;
} Row;

struct Table {
    GArray *columns, *rows; // the first row has the titles
    GPtrArray *cells;
};

Table *table_new(void) {
    Table *table = g_new(Table, 1);
    *table = (Table){g_array_new(FALSE, FALSE, sizeof(Column)), g_array_new(FALSE, FALSE, sizeof(Row)),
                     g_ptr_array_new_with_free_func(g_free)};
    table_row(table, false);
    return table;
}

void table_column(Table *table, ColumnKind kind, int width, const char *format, ...) {
    FORMATTED(title, format);
    g_array_append_vals(table->columns, &(Column){kind, width}, 1);
    table_cell(table, "%s", title);
}

void table_row(Table *table, bool stressed) {
    g_array_append_vals(table->rows, &(Row){table->cells->len, table->cells->len, stressed}, 1);
}

void table_cell(Table *table, const char *format, ...) {
    FORMATTED(text, format);
    Row *row = &g_array_index(table->rows, Row, table->rows->len - 1);
    // A damaged summary can have more in a row than in its first.
    if (row->end - row->first == table->columns->len)
        return;
    Column *column = &g_array_index(table->columns, Column, row->end++ - row->first);
    column->width = MAX(column->width, (int)g_utf8_strlen(text, -1));
    g_ptr_array_add(table->cells, g_steal_pointer(&text));
}

void table_number(Table *table, double value, int decimals) {
    if (isnan(value))
        table_cell(table, "-");
    else
        table_cell(table, decimals ? "%.*f" : "%.*g", decimals ? decimals : 3, value);
}

void table_figure(Table *table, const json_t *object, const Figure *figure) {
    table_number(table, figure->factor * json_member_number(object, figure->key), figure->decimals);
}

char *member_size(const json_t *object, const char *key) {
    return g_format_size_full(MAX(json_integer_value(json_object_get(object, key)), 0), G_FORMAT_SIZE_IEC_UNITS);
}

void table_size(Table *table, const json_t *object, const char *key) {
    g_autofree char *size = member_size(object, key);
    table_cell(table, "%s", json_member_count(object, key) ? size : "-");
}

static void add_text_row(Page *page, const Table *table, Row row) {
    const Column *columns = (const Column *)table->columns->data;
    int spaces = 0; // held back, so that no line ends in any
    for (guint i = 0; i < row.end - row.first; i++) {
        const char *text = table->cells->pdata[row.first + i];
        bool to_right = columns[i].kind == COLUMN_NUMBER;
        int padding = columns[i].width - (int)g_utf8_strlen(text, -1);
        spaces += (i > 0) + (i > 0 && !to_right) + (to_right ? padding : 0);
        if (*text) {
            g_string_append_printf(page->text, "%*s", spaces, "");
            page_write(page, text);
            spaces = 0;
        }
        spaces += to_right ? 0 : padding;
    }
}

// A browser would break a line after a flag's dash.
static void write_flags(Page *page, const char *flags) {
    g_auto(GStrv) words = g_strsplit(flags, " ", -1);
    for (char **word = words; *word; word++) {
        page_write(page, word == words ? "" : " ");
        page_element(page, "span", *word);
    }
}

static void add_html_row(Page *page, const Table *table, Row row) {
    static const char *const classes[] = {"", " class=name", " class=flags", " class=prose"};
    page_markup(page, "<tr%s>", row.stressed ? " class=stressed" : "");
    for (guint i = 0; i < row.end - row.first; i++) {
        ColumnKind kind = g_array_index(table->columns, Column, i).kind;
        page_markup(page, "<t%c%s>", row.first ? 'd' : 'h', classes[kind]);
        (kind == COLUMN_FLAGS ? write_flags : page_write)(page, table->cells->pdata[row.first + i]);
    }
}

void page_table(Page *page, Table *table) {
    page_markup(page, "<div class=wide><table class=figures>");
    for (guint i = 0; i < table->rows->len; i++) {
        (page_is_html(page) ? add_html_row : add_text_row)(page, table, g_array_index(table->rows, Row, i));
        g_string_append_c(page->text, '\n');
    }
    page_markup(page, "</table></div>\n");
    g_array_unref(table->columns);
    g_array_unref(table->rows);
    g_ptr_array_unref(table->cells);
    g_free(table);
}
