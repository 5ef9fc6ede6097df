// A table: its columns, then its cells row by row.
#pragma once

#include "base/json.h"
#include "report/page.h"

// Numbers go to the right. In HTML, flags and prose can take several lines.
typedef enum { COLUMN_NUMBER, COLUMN_NAME, COLUMN_FLAGS, COLUMN_PROSE } ColumnKind;

typedef struct Table Table;

Table *table_new(void);

// On a terminal, it is at least `width` wide.
void table_column(Table *table, ColumnKind kind, int width, const char *format, ...) G_GNUC_PRINTF(4, 5);

// A stressed row stands out in HTML. A row may leave out its last cells.
void table_row(Table *table, bool stressed);
void table_cell(Table *table, const char *format, ...) G_GNUC_PRINTF(2, 3);

// With three significant digits if `decimals` is 0, and a dash for NaN.
void table_number(Table *table, double value, int decimals);

// A column of the objects' member `key`, times `factor`.
typedef struct {
    const char *key, *title;
    int width, decimals;
    double factor;
} Figure;

void table_figure(Table *table, const json_t *object, const Figure *figure);

// A member that counts bytes, with its unit. In a table, none is a dash.
char *member_size(const json_t *object, const char *key);
void table_size(Table *table, const json_t *object, const char *key);

// Takes over the table.
void page_table(Page *page, Table *table);
